"""Keeps the session's Keras model and the trainer's steps and variables alike."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from kerasfleet.arrays.values import Copies, Role
from kerasfleet.batches.batch import Batch, Signature
from kerasfleet.cluster.peers import Peers
from kerasfleet.engine.driver import Driver
from kerasfleet.program.backend import Traced, UnsplittableError
from kerasfleet.program.onlookers import has_plain_metrics
from kerasfleet.program.program import Program
from kerasfleet.program.watching import with_watched_variables
from kerasfleet.r_protocol.notices import Notices
from kerasfleet.r_protocol.routines import Routine
from kerasfleet.sources.pending import without_pending_calls
from kerasfleet.wire.protocol import Kind, Reading


class Mirror:
    def __init__(self, program: Program, driver: Driver, peers: Peers, notices: Notices) -> None:
        self.latest = Reading({}, None, ())  # the outputs of the last step that has been read
        self.seconds = 0.0  # spent on writing snapshots into the model
        self._program = program
        self._driver = driver
        self._peers = peers
        self._notices = notices
        self._loaded: set[str] = set()  # the keys of the variables that the trainer has

    # From the trainer to the model

    def logs(self, at_end: bool = False) -> dict[str, Any]:
        """The logs after the `latest` step. See `Program.logs`."""
        return self._program.logs(self.latest, at_end)

    def note_outputs(self, reading: Reading) -> None:
        if reading.step is not None:
            self.latest = replace(reading, values={})

    def update_model(self) -> None:
        """Writes the snapshot into the session's model."""
        self._update_from(self._driver.snapshots.variables())

    def update_metrics_and_scalars(self) -> None:
        """Writes only these parts of the snapshot into the model. A learning rate is a scalar."""
        roles, parts = self._program.state.roles, self._driver.snapshots.variables().items()
        self._update_from(
            {k: its for k, its in parts if roles[k] is Role.SUMMED or not its[0].ndim}
        )

    # From the model to the trainer

    def trace_for(self, kind: Kind, batch: Batch, fixed_rows: int | None) -> Routine[Traced]:
        """Traces a step for a batch that no step takes yet, and sends it to the trainer."""
        program, count = self._program, len(self._program.steps)
        try:
            traced = without_pending_calls(partial(program.trace_for, kind, batch, fixed_rows))
        except UnsplittableError as error:
            yield from self._go_on_with_one_device(error, None)
            return (yield from self.trace_for(kind, batch, fixed_rows))
        if len(program.steps) > count:
            yield from self._load(traced)
        return traced

    def _load(self, traced: Traced) -> Routine[None]:
        """Sends a new step to the trainer, with the variables that it does not have yet."""
        state = self._program.state
        new = set(traced.keys) - self._loaded
        values = state.read(key for key in state.roles if key in new or key not in state.known)
        if values:
            values = self._write((yield from self._peers.values_of_first_worker(values)))
        self._loaded |= new
        step = with_watched_variables(traced, self._program.model, state)
        self._driver.load(step, sum(state.known[key].nbytes for key in step.writes))
        self._assign({key: values[key] for key in new})

    def trace_again(
        self, signatures: Sequence[tuple[Kind, Signature]] | None = None
    ) -> Routine[None]:
        """Replaces the steps by those of the model as it now is. None may be in flight."""
        before = self._program.forget_steps()
        if before:
            self._driver.clear()
            self._loaded.clear()
        signatures = before if signatures is None else signatures
        try:
            for kind, signature in signatures:
                trace = partial(self._program.trace_signature, kind, signature)
                yield from self._load(without_pending_calls(trace))
        except UnsplittableError as error:
            yield from self._go_on_with_one_device(error, signatures)

    def restore(self, values: Mapping[str, Copies], latest: Reading) -> None:
        """Puts a checkpoint's variables into the model and the trainer."""
        self.assign(values)
        self.latest = latest

    def assign(self, values: Mapping[str, Copies]) -> None:
        """Sets variables in the model and in the trainer."""
        self._assign(self._write(values))

    def push_changes(self, rebuilt: bool, only_scalars: bool) -> Routine[None]:
        """Sends on what callbacks have done to the model. They may have `rebuilt` its steps."""
        changes = self._program.state.changes(only_scalars)
        if (yield from self._peers.share_changes(changes, rebuilt, self.assign)):
            yield from self.trace_again()

    def reset_metrics(self) -> None:
        program = self._program
        only_sums = has_plain_metrics(program)
        self._assign(program.state.read_after_reset(program.model.reset_metrics, only_sums))

    def _go_on_with_one_device(
        self, error: UnsplittableError, signatures: Sequence[tuple[Kind, Signature]] | None
    ) -> Routine[None]:
        """Replaces the trainer by one with a single device, and traces the steps again."""
        if not self._peers.has_whole_batches:
            raise error
        was_running = self._driver.has_trainer
        yield from self._driver.keep_to_one_device()
        self.update_model()  # The new steps start from the model, which may lag behind.
        self._program.aim_at_one_replica()
        text = " ".join([error.message, "So this call runs on one device.", *error.hints])
        self._notices.inform("one_device", text)
        yield from self.trace_again(signatures)
        if was_running:
            self._driver.start()

    def _update_from(self, snapshot: dict[str, Copies]) -> None:
        state, began = self._program.state, time.monotonic()
        for key in [key for key in snapshot if key in state.known]:  # A pack's are no model's.
            copies = snapshot.pop(key)  # Each is freed once the model has it.
            if len(copies) > 1 or copies[0] is not state.known[key]:
                state.write({key: copies})
                if len(copies) == 1:
                    self._driver.snapshots.share(copies, (state.known[key],), key)
        self.seconds += time.monotonic() - began

    def _write(self, values: Mapping[str, Copies]) -> dict[str, Copies]:
        """Writes into the model what it lacks, and returns the values as the model's own arrays.

        When a snapshot holds one of the model's own arrays, `update_model` leaves that variable
        alone. Otherwise it would set back a seed which only the preprocessing has moved on.
        """
        state = self._program.state
        state.write(
            {k: its for k, its in values.items() if its[1:] or its[0] is not state.known.get(k)}
        )
        return {k: its if its[1:] else (state.known[k],) for k, its in values.items()}

    def _assign(self, values: Mapping[str, Copies]) -> None:
        if values := {key: copies for key, copies in values.items() if key in self._loaded}:
            self._driver.assign(values)
