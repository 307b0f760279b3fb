"""The random streams that a model's `preprocess_samples` draws from, so that a fit can save them.

They are found by watching the method: Keras's seed generators in the order of their first use, and
each of the session's *shared* streams that a call has moved on.
"""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kerasfleet.arrays.values import Array
from kerasfleet.system.patching import replaced

States = dict[str, list[Array]]

_R_TWISTER = (10403, 624)  # how `.Random.seed` begins after set.seed(), with the default kinds
SEEDS = "seeds"  # the key of the seed generators' states. Any other key is a shared stream's name.


@dataclass(frozen=True)
class Shared:
    """A stream that other code of the session may draw from too."""

    read: Callable[[], list[Array]]
    write: Callable[[Sequence[Array]], None]


def of_python(generator: Any) -> Shared:
    """The stream of the module `random`, or of a `random.Random`."""

    def read() -> list[Array]:
        _, words, spare = generator.getstate()
        return [np.array(words, np.uint32), np.array([] if spare is None else [spare])]

    def write(state: Sequence[Array]) -> None:
        version, spare = random.Random.VERSION, next(iter(state[1].tolist()), None)
        generator.setstate((version, tuple(state[0].tolist()), spare))

    return Shared(read, write)


def of_r(read: Callable[[], Any], write: Callable[[Any], None]) -> Shared:
    """These R functions get and set `.Random.seed`, which is empty until R first draws."""
    return Shared(lambda: [np.array(read(), np.int32)], lambda state: write(state[0]))


_NUMPY = Shared(
    lambda: [np.array(part) for part in list(np.random.get_state())[1:]],
    lambda state: np.random.set_state(("MT19937", state[0], *(part.item() for part in state[1:]))),
)


class Randomness:
    """It does nothing until it `is_watching`. `shared` has the streams of R and the backend.

    `methods` has the owner and the name of each method by which Keras draws a seed.
    """

    def __init__(self, methods: Sequence[tuple[Any, str]], shared: Mapping[str, Shared]) -> None:
        self.is_watching = False
        self._methods = methods
        self.shared = {"python": of_python(random), "numpy": _NUMPY, **shared}
        self._used: set[str] = set()
        self._generators: dict[int, Any] = {}
        self._waiting_seeds: list[Array] = []  # restored states whose generators are not yet known

    def run(self, function: Callable[[], Any]) -> Any:
        if not self.is_watching:
            return function()
        if self._waiting_seeds:
            with self.keeping_shared(), self._noting_generators():
                function()
            for generator, state in zip(
                self._generators.values(), self._waiting_seeds, strict=False
            ):
                generator.state.assign(state)
            self._waiting_seeds = []
        before = self._read_shared(self.shared.keys() - self._used)
        with self._noting_generators():
            result = function()
        after = self._read_shared(before)
        self._used |= {n for n in before if not all(map(np.array_equal, before[n], after[n]))}
        return result

    def read(self) -> States:
        seeds = [np.array(generator.state.numpy()) for generator in self._generators.values()]
        seeds = self._waiting_seeds or seeds
        return {**self._read_shared(self._used), **({SEEDS: seeds} if seeds else {})}

    def write(self, states: States) -> None:
        self._waiting_seeds = list(states.get(SEEDS, ()))
        for name in states.keys() & self.shared.keys():
            self._used.add(name)
            self.shared[name].write(states[name])

    @contextlib.contextmanager
    def keeping_shared(self) -> Iterator[None]:
        """Undoes the draws from shared streams of a call that an unbroken fit would not make."""
        before = self._read_shared(self.shared)
        try:
            yield
        finally:
            for name, state in before.items():
                self.shared[name].write(state)

    @contextlib.contextmanager
    def fixed(self) -> Iterator[None]:
        """Meanwhile, the streams of R, Python and NumPy draw the same numbers in any session."""
        with self.keeping_shared():
            random.seed(1)
            np.random.seed(1)
            if "r" in self.shared:
                words = _NUMPY.read()[0].view(np.int32)
                self.shared["r"].write([np.concatenate([_R_TWISTER, words], dtype=np.int32)])
            yield

    def _read_shared(self, names: Any) -> States:
        return {name: self.shared[name].read() for name in sorted(names)}

    @contextlib.contextmanager
    def _noting_generators(self) -> Iterator[None]:
        def noting(draw: Callable[..., Any]) -> Callable[..., Any]:
            def method(generator: Any, *args: Any, **kwargs: Any) -> Any:
                self._generators.setdefault(id(generator), generator)
                return draw(generator, *args, **kwargs)

            return method

        with contextlib.ExitStack() as stack:
            for owner, name in self._methods:
                stack.enter_context(replaced(owner, name, noting(getattr(owner, name))))
            yield
