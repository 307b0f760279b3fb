"""Errors that R raises as classed conditions. Their messages speak R."""

from __future__ import annotations


def printable(text: str) -> str:
    """A path in it may have bytes that are no text in Python's locale, which R cannot take."""
    return text.encode(errors="surrogateescape").decode(errors="replace")


class FleetError(Exception):
    """What went wrong, then hints on what to do. `kind` names the R class."""

    kind: str

    def __init__(self, message: str, *hints: str) -> None:
        super().__init__(message)
        self.message = message
        self.hints = hints

    def describe(self) -> dict[str, object]:
        """What R makes its condition from."""
        hints = list(map(printable, self.hints))
        return {
            "kind": self.kind,
            "message": printable(self.message),
            "hints": hints,
            "parent": self.__cause__,
        }


class ArgumentError(FleetError):
    kind = "argument"


class GeneratorError(FleetError):
    kind = "generator"


class DrawError(GeneratorError):
    """R could not make a batch. R raises the condition that it has kept under `key`."""

    def __init__(self, key: int, message: str) -> None:
        super().__init__(message)
        self._key = key

    def describe(self) -> dict[str, object]:
        return {**super().describe(), "key": self._key}


class BatchError(FleetError):
    kind = "batch"


class ModelError(FleetError):
    kind = "model"


class CallbackError(FleetError):
    kind = "callback"


class TrainerError(FleetError):
    kind = "trainer"


class LauncherError(TrainerError):
    """With `may_pass`, the cause may be gone a little later, as a network's outage is."""

    kind = "launcher"

    def __init__(self, message: str, *hints: str, may_pass: bool = False) -> None:
        super().__init__(message, *hints)
        self.may_pass = may_pass


class DivergenceError(FleetError):
    kind = "divergence"


class CheckpointError(FleetError):
    kind = "checkpoint"


class TemporaryFolderError(FleetError):
    kind = "temporary_folder"
