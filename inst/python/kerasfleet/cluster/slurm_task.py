"""Whether the other tasks of a Slurm step run this script too.

The environment cannot tell. A shell from `srun -n 8 --pty bash` has the variables of a step of
eight tasks, and hands them on to each `srun` and `sbatch` that is typed there. Slurm always sets
SLURM_TASK_PID anew, so this looks at that process.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Task:
    """The process that Slurm started, which is this one or an ancestor."""

    is_batch_script: bool
    has_terminal: bool
    runs_this_script: bool  # false if the task is a prompt, at which someone started R


def runs_alone(env: Mapping[str, str]) -> bool:
    task = _look_at(env.get("SLURM_TASK_PID", ""))
    if task and task.is_batch_script:
        return True
    if not env.get("SLURM_PTY_PORT"):
        return False
    if task is None:  # As in a container. Only the first task gets the terminal.
        return env.get("SLURM_PROCID") == "0"
    return task.has_terminal and not task.runs_this_script


def _look_at(pid: str) -> Task | None:
    try:
        folder = Path("/proc", str(int(pid)))
        parent = (folder / "stat").read_bytes().rpartition(b")")[2].split()[1].decode()
        # A shell with a prompt gives each command a process group of its own.
        same_group = os.getpgid(int(pid)) == os.getpgid(0)
        return Task(
            is_batch_script=any(b".batch]" in word for word in _command_of(parent)),
            has_terminal=os.readlink(folder / "fd" / "0").startswith("/dev/pts/"),
            runs_this_script=same_group and any(map(_gives_r_a_script, _command_of("self"))),
        )
    except (OSError, ValueError):
        return None


def _command_of(pid: str) -> list[bytes]:
    try:
        return Path("/proc", pid, "cmdline").read_bytes().split(b"\0")
    except OSError:  # Slurm's daemon is root's, and a site may hide other users' processes.
        return []


def _gives_r_a_script(argument: bytes) -> bool:
    return argument in (b"-e", b"-f") or argument.startswith(b"--file=")
