"""What a backend does in the session. `backends/running.py` has what it does in the trainer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from kerasfleet.arrays.values import Array
from kerasfleet.batches.batch import Batch, Signature
from kerasfleet.batches.labels import Labels
from kerasfleet.program.kept import Kept
from kerasfleet.program.logs import LogSources
from kerasfleet.program.state import State, Variables
from kerasfleet.r_protocol.errors import ModelError
from kerasfleet.r_protocol.notices import Notices
from kerasfleet.sources.randomness import Shared
from kerasfleet.wire.protocol import Kind, Start, Step, Variable

Inputs = tuple[Mapping[str, Array], Sequence[Array]]
"""The value of each of a step's variables, and the arrays of a batch."""


@dataclass(frozen=True)
class SessionDevices:
    """How the session is set up, which a trainer is to follow."""

    gpus: tuple[str, ...]  # for each GPU that the session uses, the machine's name of its card
    scope: tuple[str, ...]  # the devices that the model was built for, if it says
    start: Start  # with the session's settings, and no devices yet
    present: Callable[[], Sequence[str]]  # all that a trainer on a thread could use
    # Inside this context, a trainer on a thread is deterministic. None if it cannot be.
    determinism: Callable[[], AbstractContextManager[object]] | None
    unused: str = ""  # an accelerator that the backend has, and that is no GPU of NVIDIA's


@dataclass(frozen=True)
class Target:
    """What a model is traced for.

    `seeded`, `step_reduction` and `sync_batch_norm` are the user's settings.
    """

    several_replicas: bool
    gpu: bool
    deterministic: bool
    seeded: bool
    step_reduction: str
    sync_batch_norm: bool
    in_cluster: bool = False
    flash_attention: bool = False  # whether to keep it where it cannot be split by rows
    for_packs: bool = False  # whether each log is to be an output, with its value for the pass
    stops_at_nan: bool = False  # whether a step is undone if it makes the weights not finite
    other_release: str = ""  # if the trainer has one of the backend, the way to get the session's
    # Where the trainer's GPUs are on another machine, this has that machine's JAX call a function.
    ask_machine: Callable[..., Any] | None = field(default=None, compare=False)


class UnsplittableError(ModelError):
    """A step would give one device's answer on one device only."""


@dataclass(frozen=True)
class Traced:
    """A step, and what the session needs in order to read its outputs."""

    step: Step
    signature: Signature
    logs: LogSources
    pack_predictions: Callable[[list[Array]], Any]  # into what `predict_step` returned
    loss_tracker: Any  # the metric whose result is the log "loss", or None
    seed_generators: Sequence[Any]  # the generators that the step draws from
    labels: frozenset[Labels]  # the arrays that a sparse cross-entropy is sure to take as labels
    # Gives a step from `packs.packed` the code for all its members, if the backend needs that.
    for_pack: Callable[[Step], Step] = lambda step: step

    @property
    def keys(self) -> list[str]:
        return [captured.key for captured in self.step.captures if isinstance(captured, Variable)]


@dataclass(frozen=True)
class Draft:
    """A trace that has succeeded. `export` makes it the step of a given number.

    That raises an `UnsplittableError` if the step is for several replicas, and must not be.
    """

    export: Callable[[int], Traced]
    saw_open_length: bool = False  # whether the user's code looked at an open axis, but the first


class Tracer(Protocol):
    def signature_for(self, kind: Kind, batch: Batch, fixed_rows: int | None) -> Signature:
        """The shapes that fit() would show a step. `fixed_rows` is as in `Source`."""

    def build(self, kind: Kind, signature: Signature | None) -> None:
        """Builds what Keras builds before its first callback; with None, the optimizer alone."""

    def trace(self, kind: Kind, signature: Signature) -> Draft:
        """Raises a FleetError to refuse the model, or else whatever the model's code raises."""


class Backend(Protocol):
    """Made from a model and its dialect. It first checks the private APIs that it will need."""

    title: str
    exact_shapes: bool  # whether a step takes only one shape, with the rows of all workers
    narrows: bool  # whether the backend cuts 64-bit numbers to 32 bits
    builds_first: bool  # whether Keras builds the model before it calls any callback
    can_keep_to_loopback: bool  # whether the trainers of one machine can listen there alone
    open_port_risk: str  # what a stranger can do at a trainer's port
    variables: Variables

    def devices(self) -> SessionDevices: ...

    def secured(self, start: Start, key: bytes, host: str, folder: str) -> Start:
        """Has a cluster's trainers prove to each other that they know `key`, where they can.

        The first one is at `host`. Files for that go into a private `folder`.
        """

    def tracer(self, state: State, target: Target, notices: Notices, exports: Kept[Any]) -> Tracer:
        """One for the model as it now is. It adds the variables of its steps to `state`.

        In `exports` it keeps what it has made of a trace, for other models with the same trace.
        """

    def describe(self) -> str:
        """The backend's version, and whatever else about this session can change a trace."""

    def digest(self, step: Step) -> str | None:
        """Equal for two steps of the same program, in any session that is described alike."""

    def member_bytes(self, step: Step) -> int:
        """About the memory that each member of a pack adds to this step."""

    def run_on_host(self, step: Step, inputs: Sequence[Inputs]) -> list[dict[str, Array]]:
        """Runs a step for one CPU on each of the inputs. Returns the variables that it writes."""

    def random_streams(self) -> dict[str, Shared]:
        """The backend's own random streams, which code in the session may draw from."""

    def as_tensor(self, array: Array) -> Any:
        """What the model's `preprocess_samples` is given for an array."""

    def gradients(self, loss: Callable[[], Any], variables: Sequence[Any]) -> list[Any]:
        """The gradient of `loss()` for each of Keras's `variables`, worked out in the session."""

    def on_host(self) -> AbstractContextManager[object]:
        """Keeps the session's own computing off the GPUs."""
