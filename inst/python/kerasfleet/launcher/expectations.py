"""What a far trainer may send, by what it has been asked. Anything else raises. No I/O."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kerasfleet.arrays.values import Array, Copies, Role, count_values
from kerasfleet.far.answers import MOST_TEXT
from kerasfleet.wire.protocol import (
    Command,
    Done,
    Failed,
    Load,
    Piece,
    Read,
    Reading,
    Reset,
    RunStep,
    Start,
    TensorType,
    Variable,
)

_TEXT_BYTES = 3 * 12 * MOST_TEXT  # JSON has up to 12 bytes for a character.
_ARRAY_BYTES = 512  # that describe one array
_OPEN_BYTES = 1 << 30  # for an array whose size the trace leaves open, such as text


class UnaskedError(Exception):
    pass


def _insist(condition: object, what: str) -> None:
    if not condition:
        raise UnaskedError(what)


def _most_bytes(type_: TensorType, rows: int = 1, values: int = 1) -> int:
    """An open first axis has a batch's `rows`, or else up to one place for each of its `values`."""
    if type_.dtype == "string" or None in type_.shape[1:]:
        return _OPEN_BYTES
    if type_.shape[:1] != (None,):
        return type_.nbytes
    return max(type_.nbytes * rows, min(type_.nbytes * values, _OPEN_BYTES))


@dataclass(frozen=True)
class _Question:
    kind: type
    most_bytes: int
    variables: dict[str, Variable]


class Expectations:
    """`ask` is called before a command is sent. The other methods run on the reading thread."""

    def __init__(self) -> None:
        self._questions: deque[_Question] = deque()
        self._replicas = 1
        self._variables: dict[str, Variable] = {}
        self._outputs: dict[int, tuple[TensorType, ...]] = {}  # by the step's number
        self._pieces = 0  # how many the side channel may still bring
        self._snapshot = _Question(Read, 0, {})  # the latest request for one

    def ask(self, command: Command | Reset) -> None:
        size = _TEXT_BYTES
        match command:
            case Start(devices):
                self._replicas = len(devices)
            case Load(step):
                loaded = {each.key: each for each in step.captures if isinstance(each, Variable)}
                self._variables = self._variables | loaded  # Earlier questions keep their own.
                self._outputs[step.number] = step.outputs
            case RunStep():
                size += self._state_bytes(False) + self._output_bytes(command)
            case Read(snapshot):
                size += self._state_bytes(snapshot) + self._logs_bytes()
        self._questions.append(question := _Question(type(command), size, self._variables))
        if isinstance(command, Read) and (command.aside or command.last):
            self._pieces, self._snapshot = self._pieces + len(self._variables), question

    def check_answer_size(self, size: int) -> None:
        most = self._questions[0].most_bytes if self._questions else _TEXT_BYTES
        _insist(size <= most, f"an answer of {size} bytes, where {most} would do")

    def check_piece_size(self, size: int) -> None:
        _insist(self._pieces and size <= self._snapshot.most_bytes, f"a piece of {size} bytes")

    def answer(self, message: Any) -> Done | Failed | Reset:
        """The message as a local trainer's would be. JSON has turned its tuples into lists."""
        _insist(self._questions, "an answer without a command")
        question = self._questions.popleft()
        if isinstance(message, Reset) and question.kind is Reset:
            return message
        _insist(isinstance(message, Done | Failed), "an answer of an unknown kind")
        printed = tuple((str(stream), str(text)) for stream, text in message.printed)
        if isinstance(message, Failed):
            return Failed(str(message.text), printed)
        _insist(question.kind is not Reset, "an answer to another command")
        result = message.result
        if isinstance(result, Reading):
            values = {k: _copies(question, k, its) for k, its in result.values.items()}
            result = replace(result, values=values, outputs=_arrays(result.outputs))
        elif result is not None:
            result = tuple(list(_arrays(pieces)) for pieces in result)
        done: Done = replace(message, result=result, printed=printed)
        return done

    def piece(self, message: Any) -> Piece | Failed:
        self._pieces -= 1
        if isinstance(message, Failed):
            return Failed(str(message.text))
        _insist(isinstance(message, Piece), "a piece of an unknown kind")
        return Piece(message.key, _copies(self._snapshot, message.key, message.copies))

    def _state_bytes(self, with_shared: bool) -> int:
        copies = dict.fromkeys(Role, self._replicas) | {Role.SHARED: with_shared}
        variables = self._variables.values()
        return sum(copies[its.role] * (_most_bytes(its.type) + _ARRAY_BYTES) for its in variables)

    def _output_bytes(self, run: RunStep) -> int:
        values = count_values(run.ticket.cells) // run.batches
        sizes = (_most_bytes(type_, run.rows, values) for type_ in self._outputs[run.step])
        return sum(size + _ARRAY_BYTES for size in sizes) * run.batches * self._replicas

    def _logs_bytes(self) -> int:
        sizes = (sum(_most_bytes(t) + _ARRAY_BYTES for t in its) for its in self._outputs.values())
        return max(sizes, default=0)


def _arrays(values: Sequence[Any]) -> tuple[Array, ...]:
    _insist(all(isinstance(value, np.ndarray) for value in values), "something for an array")
    return tuple(values)


def _copies(question: _Question, key: str, values: Sequence[Any]) -> Copies:
    _insist(key in question.variables, "an unknown variable")
    copies, shape = _arrays(values), question.variables[key].type.shape
    _insist(copies and all(copy.shape == shape for copy in copies), "a variable of another shape")
    return copies
