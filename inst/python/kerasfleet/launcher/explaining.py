"""What the output of a launcher means, before its Python has answered. No I/O."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import PurePath

from kerasfleet.r_protocol.errors import LauncherError

_SCHEDULERS = {"srun", "salloc", "qrsh", "bsub"}
_QUEUED = re.compile(r"(?i)queued|waiting for (resources|dispatch)|step creation .*disabled")
_PROMPT = re.compile(r"(?i)(pass(word|phrase|code)|verification code|\(yes/no).*[:?] *\Z")
_ECHO = re.compile(r"(?m)^(>>> )*import os, sys; sys.excepthook")  # of the first line that is sent
_OURS = "kerasfleet: "  # begins a line of `start.sh`
_NO_PROMPTS = (
    "The command must run without asking anything. For ssh, use a key that is in your agent, or "
    "log in once at a terminal with a ControlMaster that stays open. The ssh of Windows has no "
    'ControlMaster, so there begin the command with `"wsl", "ssh"`.'
)
_OWN_PYTHON = "To use a Python that you have set up there yourself, give it as `python`."
# Each has a sign in the output, what it means, and the fix.
_CAUSES = (
    (
        r"Host key verification failed",
        "does not know or trust that host's key",
        "Log in there once with ssh at a terminal, and check the key.",
    ),
    (
        r"Permission denied \((?!os error)|Too many authentication failures|Access denied"
        r"|password is required",
        "was refused its login",
        _NO_PROMPTS,
    ),
    (
        r"^ssh: (connect to host|Could not resolve)|timed out during banner|Timeout, server",
        "could not reach its host",
        "Check the host's name, the network, and any VPN.",
    ),
    (
        r"(No space left on device|quota exceeded)(?s:.*)^kerasfleet: no ",
        "has no room to install in",
        'Free some, or name another disk: `before = "export XDG_CACHE_HOME=/scratch/$USER"`.',
    ),
    (r"^kerasfleet: before failed", "could not run its `before`", "Try that code after a login."),
    (
        r"^kerasfleet: no uv",
        "found no uv, and could not get it with that machine's `python3`",
        "On that machine, run: curl -LsSf https://astral.sh/uv/install.sh | sh",
    ),
    (
        r"^kerasfleet: no set-up",
        "could not set up its Python",
        f"If that machine needs a proxy, export it in `before`. {_OWN_PYTHON}",
    ),
    (
        r"^kerasfleet: old driver",
        "found an NVIDIA driver that is too old for CUDA 12",
        f"Have the driver updated to version 525 or later. {_OWN_PYTHON}",
    ),
    (
        r"srun: (command )?not found",
        "did not find srun",
        "Name a login node as `via`, or load Slurm in `before`.",
    ),
    (
        r"^srun: (unrecognized|invalid) option .*(?<!'[IBuqi]')$|Unable to allocate resources"
        r"|^srun: error: Invalid",
        "was refused its job",
        "Check the GPUs, the time and the options. `sinfo` shows what the cluster has.",
    ),
    (
        r'File "<stdin>"(?s:.*)SyntaxError: (unterminated string|EOL while)',
        "started Python without the arguments that kerasfleet adds",
        'A shell drops them, unless its code ends in `python "$@"` and is followed by a name for '
        "itself. launcher_ssh() and launcher_slurm() take such code as `before`.",
    ),
    (
        r"(?i)(invalid|unknown|illegal|unrecognized) option.*(-|')[IBuqi]\b|syntax error|-I: "
        r"|^usage: ssh",
        "does not end in Python",
        "Its last word must be a Python of the far machine. launcher_ssh() needs only the host.",
    ),
    (
        r"not found|execve\(\).*No such file|^(\S*sh|env): .*No such file",
        "did not find a program",
        "Give the whole path of the far machine's Python.",
    ),
    (r"is older than 3\.10", "has too old a Python", "Give it Python 3.10 or later."),
    (
        r"needs Linux or macOS",
        "leads to Windows",
        'Start the Python of WSL, as `c("wsl", "python3")` does.',
    ),
)


def last_words(output: str, count: int = 8) -> str:
    lines = (line for line in output.splitlines() if line.strip() and not line.startswith(_OURS))
    return "\n".join([line[:300] for line in lines][-count:])


def says_queued(output: str) -> bool:
    return bool(_QUEUED.search(output))


def may_be_queued(command: Sequence[str], output: str) -> bool:
    """Whether a scheduler may keep the command waiting, for however long."""
    has_scheduler = bool({PurePath(word).name for word in command} & _SCHEDULERS)
    return has_scheduler or says_queued(output) or f"{_OURS}submitted" in output


def installation(output: str) -> tuple[list[str], bool]:
    """The lines that tell the user of the far machine's set-up, and whether that is still on."""
    _, has_begun, since = output.partition(f"{_OURS}installing ")
    during, has_ended, _ = since.partition(f"\n{_OURS}installed")
    if not has_begun or "\n" not in during:
        return [], bool(has_begun)
    what, *lines = during.split("\n")[:-1]
    steps = re.compile(r" ?(Download|Resolved|Prepared|Installed|Bytecode|Successfully)")
    shown = [f"Installing {what}. Later calls will find it there.", *filter(steps.match, lines)]
    return [line[:500] for line in shown], not has_ended


def is_stuck(output: str) -> bool:
    """Whether the command has asked a question, or has opened a terminal that echoes its input."""
    return bool(_ECHO.search(output) or _PROMPT.search(output[-300:]))


def failure(name: str, command: Sequence[str], what: str, output: str) -> LauncherError:
    """The error for a launcher that has not started Python. `what` says what it did instead."""
    said = [f"It said:\n{words}"] if (words := last_words(output)) else []
    if _ECHO.search(output):
        fix = "Leave out ssh's or docker's `-t`, and srun's `--pty`."
        return LauncherError(f"The launcher {name} opens a terminal, which changes bytes.", fix)
    if is_stuck(output):
        return LauncherError(
            f"The launcher {name} asks for a password or an answer.", *said, _NO_PROMPTS
        )
    for word in command:
        start, space, _ = word.partition(" ")
        if space and "/" in start and re.search(f"{re.escape(start)}\\W?: ", output):
            text = f"The launcher {name} has had `{word}` split at its space, by ssh's far shell."
            fix = "Give that word as `shQuote(word)`, or as the `python` of launcher_ssh()."
            return LauncherError(text, *said, fix)
    for sign, meaning, fix in _CAUSES:
        if re.search(sign, output, re.MULTILINE):
            # To repeat a refused login may lock the account. A banner can have the other signs.
            may_pass = fix != _NO_PROMPTS
            return LauncherError(f"The launcher {name} {meaning}.", *said, fix, may_pass=may_pass)
    fix = (
        "At a terminal, the same command followed by `--version` should print Python's version. "
        "It must also pass on its standard input, which docker does only with `-i`."
    )
    fixes = [] if name.startswith("`launcher_") else [fix]
    return LauncherError(f"The launcher {name} {what}.", *said, *fixes, may_pass=True)
