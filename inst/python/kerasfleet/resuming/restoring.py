"""Puts a checkpoint into the model and the trainer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from kerasfleet.arrays.values import Copies
from kerasfleet.batches.batch import Signature
from kerasfleet.checkpoint import matching
from kerasfleet.checkpoint.record import Record
from kerasfleet.engine.context import RunContext
from kerasfleet.program import compiling
from kerasfleet.program.facts import outline
from kerasfleet.program.program import Program
from kerasfleet.r_protocol.errors import CheckpointError, ModelError
from kerasfleet.r_protocol.routines import Routine
from kerasfleet.resuming.rebuilds import Rebuilds
from kerasfleet.wire.protocol import Kind, Reading


@dataclass(frozen=True)
class Terms:
    """How a checkpoint is resumed. In a cluster, the first worker decides that for all."""

    folder: str
    lenient: bool  # whether only the weights must fit
    same_trainable: bool = True
    new_rate: str | None = None  # the script's learning rate, if it has been changed


def rate_key(program: Program) -> str | None:
    rate = compiling.learning_rate(program.model, program.dialect)
    return program.state.key_of(rate) if hasattr(rate, "numpy") else None


class Restorer:
    """`compare` is called after the first trace, and before any weight is set.

    It returns whether the steps compute what the checkpoint's did, or raises to refuse it.
    """

    def __init__(
        self,
        record: Record,
        terms: Terms,
        context: RunContext,
        rebuilds: Rebuilds,
        compare: Callable[[], Routine[bool]],
    ) -> None:
        self._compare = compare
        self._computes_the_same: bool | None = None
        self.record = record
        self._terms = terms
        self._context = context
        self._mirror, self._program = context.mirror, context.program
        self._rebuilds = rebuilds
        self._optimizer = context.program.model.optimizer
        self._variables: dict[str, Copies] | None = None

    @property
    def lacks_rebuilds(self) -> bool:
        """Whether the callbacks have rebuilt the model otherwise than before the checkpoint."""
        return self._rebuilds.history != self.record.rebuilds

    def restore(self) -> Routine[None]:
        """May be called again, to undo what hooks do twice when a fit resumes in mid-epoch."""
        behind = self.lacks_rebuilds
        if behind:
            yield from self._rebuilds.repeat(self.record.rebuilds, self._trace)
        if behind or self._computes_the_same is None:
            yield from self._trace()
        if self._variables is None:
            self._variables = self._choose_variables()
        elif behind and not self._terms.lenient:
            self._insist_on_same(self._variables)
        step, outputs = self.record.latest
        latest = Reading({}, step, tuple(np.asarray(output, "float32") for output in outputs))
        self._mirror.restore(self._variables, latest)

    def _trace(self) -> Routine[None]:
        """Builds the variables by tracing. The signatures are stored, so no batch is drawn."""
        program = self._program
        try:
            yield from self._mirror.trace_again(
                [(Kind(kind), Signature.from_json(text)) for kind, text in self.record.signatures]
            )
        except ModelError as error:
            if not (self._terms.lenient and program.model.built):
                raise self._foreign("this one rejects its batches") from error
            self.record = replace(self.record, signatures=[], latest=(None, []))
            yield from self._mirror.trace_again([])
        if not program.steps:  # Another loss may take other targets. The weights can still be set.
            declared = program.state.declared_variables()
            weights = matching.keys_in("model", declared)
            program.state.read([program.state.add(declared[key], key) for key in weights])
        if self._computes_the_same is None:
            self._computes_the_same = yield from self._compare()

    def _choose_variables(self) -> dict[str, Copies]:
        record, program, terms = self.record, self._program, self._terms
        variables, known = record.variables, program.state.known
        # A callback that has put in another optimizer has also chosen its learning rate.
        new_rate = terms.new_rate if program.model.optimizer is self._optimizer else None
        if new_rate and program.steps:
            key = rate_key(program)
            rate = (known[key],) if key else ()
            variables = matching.with_rate(variables, record.rate_key, key, rate)
        if record.backend != program.backend.title:
            variables = matching.from_other_backend(variables, known, program.state.roles)
        if terms.lenient:
            variables = self._those_that_fit(variables)
        else:
            self._insist_on_same(variables)
        if new_rate and record.identity:
            self._inform(
                f"The learning rate was {record.identity.setup.rate} when this fit began, and is "
                f"now {new_rate}. The new one holds for the steps that are still to be trained."
            )
        return variables

    def _insist_on_same(self, variables: dict[str, Copies]) -> None:
        program = self._program
        layers = outline(program.model, program.dialect)
        for difference in (
            matching.first_difference(self.record.model, layers),
            *(matching.mismatch(g, variables, program.state.known) for g in matching.GROUPS),
        ):
            if difference:
                raise self._foreign(difference)

    def _those_that_fit(self, variables: dict[str, Copies]) -> dict[str, Copies]:
        program, known = self._program, self._program.state.known
        if difference := matching.mismatch("model", variables, known):
            raise self._foreign(difference)
        left_out = {g for g in matching.GROUPS if matching.mismatch(g, variables, known)}
        # The slots of another optimizer, or for other weights, can have the same shapes.
        same_kind = self.record.model[-1] == outline(program.model, program.dialect)[-1]
        if not (same_kind and self._terms.same_trainable):
            left_out.add("optimizer")
        if not self._computes_the_same:  # Another metric's sums can have the same shapes too.
            left_out.add("metric")
            self.record = replace(self.record, latest=(None, []))
        if left_out:
            parts = "; ".join(text for group, text in matching.GROUPS.items() if group in left_out)
            self._inform(f"The checkpoint's weights are taken. Not restored: {parts}.")
        kept = (group for group in matching.GROUPS if group not in left_out)
        return {key: variables[key] for group in kept for key in matching.keys_in(group, variables)}

    def _inform(self, text: str) -> None:
        self._context.notices.inform_for_all("resume", text)

    def _foreign(self, difference: str) -> CheckpointError:
        return CheckpointError(
            f"The checkpoint in {self._terms.folder} is of another model: {difference}.",
            'Use another folder, or start afresh with `fleet_control(resume = "never")`.',
        )
