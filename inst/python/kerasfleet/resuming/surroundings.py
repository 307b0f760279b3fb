"""What a fit's sources and callbacks share outside the model, and how a resumed fit gets it back.

The *surroundings* are the session's random streams, and the R variables that a callback sets and a
generator uses. A checkpoint has them as they were at its own moment, and as they were when each
pass over a generator began. So passes that are made again yield the batches that they did then.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from kerasfleet.arrays.values import Array, digest
from kerasfleet.checkpoint.record import Record, Surrounded
from kerasfleet.r_protocol.settings import RState
from kerasfleet.resuming import plain
from kerasfleet.resuming.callback_state import Private
from kerasfleet.sources.randomness import Shared, States

_VARIABLES = "variables"
_SOURCES = "sources"  # the generators' own variables, which passing over their batches also sets


class Surroundings:
    def __init__(self, streams: Mapping[str, Shared], r_state: RState) -> None:
        self._parts = dict(streams)
        if r_state.shared_variables:
            self._parts[_VARIABLES] = _of_variables(r_state.shared_variables)
        self._sources = r_state.source_variables and _of_variables(r_state.source_variables)
        self._first = self._read(self._parts)
        self._starts = {name: _digest(state) for name, state in self._first.items()}
        self._moved = self._parts.keys() & {_VARIABLES}  # the parts that the fit has changed
        self._passes: dict[int, States] = {}  # by the number of the passage
        self._after_pass: States = {}
        self._foreseen: tuple[int, set[str]] = (-1, set())  # of the last pass; see `begin_pass`
        self._stored: States = {}  # at the moment of the checkpoint that is resumed
        self._alike: set[str] = set()  # the parts that this run has begun with as the first did

    # Keeping a record

    def begin_pass(self, number: int, was_drawn_early: bool) -> None:
        """What a pass finds as the one before has left it is forgotten once the pass is over."""
        last, foreseen = self._foreseen
        for name in foreseen:
            del self._passes[last][name]
        states = self._read(self._parts) | (self._first if was_drawn_early else {})
        self._passes[number] = states
        self._foreseen = number, states.keys() - _unlike(states, self._after_pass)

    def end_pass(self, in_lock_step: bool) -> None:
        """In lock-step, callbacks run between the draws, so the draws alone do not lead here."""
        self._after_pass = {} if in_lock_step else self._read(self._parts)

    def record(self, lock_step: Collection[str], is_finished: bool) -> Surrounded:
        now = self._read(self._parts)
        self._moved |= _unlike(now, self._first)
        states = {f"now/{name}": now[name] for name in sorted(self._moved)}
        for number, its in self._passes.items():
            states |= {f"{number}/{name}": its[name] for name in sorted(self._moved & its.keys())}
        if self._sources and (is_finished or (lock_step and "r" in self._moved)):
            states[f"now/{_SOURCES}"] = self._sources.read()
        return Surrounded(self._starts, sorted(lock_step), states)

    # Resuming

    def resume(self, record: Record, is_first_worker: bool, is_data_alike: bool) -> None:
        """Another worker's generator must not go on with the first worker's random numbers."""
        surrounded = record.surrounded
        self._alike = {n for n, start in surrounded.starts.items() if self._starts.get(n) == start}
        for key, state in surrounded.states.items():
            moment, _, name = key.partition("/")
            if is_first_worker or (is_data_alike and name in self._alike):
                self._moved |= self._parts.keys() & {name}
                its = self._stored if moment == "now" else self._passes.setdefault(int(moment), {})
                its[name] = state
        if not surrounded.starts:  # Format 3 has only the streams of the preprocessing.
            self._alike = self._parts.keys() & record.randomness.keys()
            self._moved |= self._alike
            self._passes[0] = {name: self._first[name] for name in self._alike}
        self._starts = surrounded.starts or self._starts

    def go_on(self) -> None:
        """Puts all as it was at the checkpoint's moment."""
        self.write(self._stored)

    def go_on_with_sources(self) -> None:
        """Call only if the generators are known to be those of the checkpoint."""
        if self._sources and _SOURCES in self._stored:
            self._sources.write(self._stored[_SOURCES])

    def go_back(self, number: int, is_current: bool) -> bool:
        """Puts all as that pass has found it, if the pass can be repeated. Returns whether it did.

        A script that has begun with other random numbers cannot repeat its earlier passes.
        """
        its = self._passes.get(number, {})
        states = {name: its[name] for name in its if is_current or name in self._alike}
        self.write(states)
        return bool(states)

    def read(self) -> States:
        """The parts that the fit has changed."""
        return self._read(self._moved)

    def write(self, states: States) -> None:
        for name in states.keys() & self._parts.keys():
            self._parts[name].write(states[name])

    def _read(self, names: Collection[str]) -> States:
        return {name: self._parts[name].read() for name in names}


def _unlike(states: States, others: States) -> set[str]:
    return {name for name, its in states.items() if not plain.are_equal(its, others.get(name))}


def _digest(state: Sequence[Array]) -> str:
    return digest(b"".join(array.tobytes() for array in state))


def _of_variables(access: Private) -> Shared:
    """The first array has the bytes of their JSON, which refers to the other arrays."""

    def read() -> list[Array]:
        arrays: list[Array] = []
        text = json.dumps(plain.to_json(plain.frozen_copy(access[0]() or {}), arrays))
        return [np.frombuffer(text.encode(), np.uint8), *arrays]

    def write(state: Sequence[Array]) -> None:
        access[1](plain.from_json(json.loads(state[0].tobytes()), state[1:]))

    return Shared(read, write)
