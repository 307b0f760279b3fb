"""What the output of a launcher means, before its Python has answered. No I/O."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import PurePath

from kerasfleet.r_protocol.errors import LauncherError

_SCHEDULERS = {"srun", "salloc", "qrsh", "bsub"}
_QUEUED = re.compile(r"(?i)queued|waiting for (resources|dispatch)|step creation .*disabled")
_PROMPT = re.compile(r"(?i)(pass(word|phrase|code)|verification code|\(yes/no).*[:?] *\Z")
_ECHO = "import os, sys; sys.excepthook"  # the start of the first line that a launcher is sent
_NO_PROMPTS = (
    "The command must run without asking anything. For ssh, use a key that is in your agent, or "
    "log in once at a terminal with a ControlMaster that stays open. The ssh of Windows has no "
    'ControlMaster, so there begin the command with `"wsl", "ssh"`.'
)
# Each has a sign in the output, what it means, and the fix.
_CAUSES = (
    (
        r"Host key verification failed",
        "does not know or trust that host's key",
        "Run the same ssh command once at a terminal, and check the key.",
    ),
    (
        r"Permission denied \(|Too many authentication failures|Access denied|password is required",
        "was refused its login",
        _NO_PROMPTS,
    ),
    (
        r"not found|execve\(\).*No such file|^(\S*sh|env): .*No such file",
        "did not find a program",
        "Its last word must be a Python of the far machine. Give that Python's whole path.",
    ),
    (r"is older than 3\.10", "has too old a Python", "Give it Python 3.10 or later."),
    (
        r"needs Linux or macOS",
        "leads to Windows",
        'Start the Python of WSL, as `c("wsl", "python3")` does.',
    ),
)


def last_words(output: str, count: int = 8) -> str:
    return "\n".join([line[:300] for line in output.splitlines() if line.strip()][-count:])


def is_queued(command: Sequence[str], output: str) -> bool:
    """Whether a scheduler may keep the command waiting, for however long."""
    return bool(_QUEUED.search(output) or {PurePath(word).name for word in command} & _SCHEDULERS)


def is_stuck(output: str) -> bool:
    """Whether the command has asked a question, or has opened a terminal that echoes its input."""
    return _ECHO in output or bool(_PROMPT.search(output[-300:]))


def failure(name: str, what: str, output: str) -> LauncherError:
    """The error for a launcher that has not started Python. `what` says what it did instead."""
    said = [f"It said:\n{words}"] if (words := last_words(output)) else []
    if _ECHO in output:
        fix = "Leave out ssh's or docker's `-t`, and srun's `--pty`."
        return LauncherError(f"The launcher {name} opens a terminal, which changes bytes.", fix)
    if is_stuck(output):
        return LauncherError(
            f"The launcher {name} asks for a password or an answer.", *said, _NO_PROMPTS
        )
    for sign, meaning, fix in _CAUSES:
        if re.search(sign, output, re.MULTILINE):
            # To repeat a refused login may lock the account. A banner can have the other signs.
            may_pass = fix != _NO_PROMPTS
            return LauncherError(f"The launcher {name} {meaning}.", *said, fix, may_pass=may_pass)
    fix = (
        "At a terminal, the same command followed by `--version` should print Python's version. "
        "It must also pass on its standard input, which docker does only with `-i`."
    )
    return LauncherError(f"The launcher {name} {what}.", *said, fix, may_pass=True)
