"""Begins the epoch in which a resumed fit goes on."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from kerasfleet.checkpoint.record import Stage
from kerasfleet.engine.context import RunContext
from kerasfleet.program.callbacks import Callbacks
from kerasfleet.r_protocol.routines import Routine
from kerasfleet.resuming.passing_over import PassingOver
from kerasfleet.resuming.restoring import Restorer
from kerasfleet.resuming.trail import Trail
from kerasfleet.sources.randomness import SEEDS, States
from kerasfleet.sources.stream import Stream


def resume_epoch(
    context: RunContext,
    restorer: Restorer,
    streams: Sequence[Stream],
    trail: Trail,
    callbacks: Callbacks,
    begin_epoch: Callable[[], Routine[None]],
    restore: Callable[[], Routine[None]],
) -> Routine[PassingOver]:
    """Brings the sources, the preprocessing and the random streams to the checkpoint's place.

    `begin_epoch` is as for any epoch. `restore` puts the model and the callbacks back.
    """
    record = restorer.record
    source, prepares = streams[0].source, callbacks.may_prepare_source
    surroundings, stage = trail.surroundings, record.position.stage
    over = PassingOver(record, streams, context, surroundings, prepares("on_test_begin"))
    # The other workers' generators must not go on with the first one's random numbers.
    is_own = context.team.rank == 0 or source.divisible
    states = {name: its for name, its in record.randomness.items() if is_own or name == SEEDS}

    def go_on() -> None:
        surroundings.go_on()
        trail.randomness.write(states)

    def begin() -> Routine[States]:
        """Returns the surroundings with which the next step is to begin."""
        go_on()
        yield from begin_epoch()
        if stage is not Stage.START:
            go_on()
        return surroundings.read()

    present = yield from begin()
    has_passed_over = yield from over.earlier_passes()
    # A callback that prepares the source has to do so after the earlier epochs' batches.
    needs_hook = has_passed_over and prepares("on_epoch_begin")
    if any((yield from context.peers.gather(needs_hook))) and not restorer.lacks_rebuilds:
        yield from restore()
        present = yield from begin()
    has_repeated = yield from over.current_pass()
    # Unless callbacks see each step, a generator is drawn from ahead of the checkpoint's step.
    was_ahead = stage is Stage.TRAINING and "train" not in record.surrounded.lock_step
    if over.has_gone_back and not (was_ahead and has_repeated):
        surroundings.write(present)
    if over.has_passed_over and not was_ahead:
        surroundings.go_on_with_sources()
    is_start = stage is Stage.START
    trail.randomness.write({n: its for n, its in states.items() if n == SEEDS or not is_start})
    return over
