"""Words the commands of launcher_ssh() and launcher_slurm(), whose arguments R has checked."""

from __future__ import annotations

import importlib
import importlib.metadata
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

# ssh takes the first value that it is given for an option, so the user's own come before these.
_SSH = (
    *("-oBatchMode=yes", "-oConnectTimeout=20", "-oServerAliveInterval=15"),
    *("-oRemoteCommand=none", "-T"),
)
_ONE_TASK = ("--nodes=1", "--ntasks=1", "--ntasks-per-node=1")  # srun takes the last value.


@dataclass(frozen=True)
class Recipe:
    """`host` is reached by ssh. `job` has the options of srun, or is None without Slurm."""

    name: str
    host: str | None
    python: str | None
    before: Sequence[str]
    ssh: Sequence[str] = ()
    job: Sequence[str] | None = None
    has_gpus: bool = True  # whether a job asks for any

    def command(self, backend: str) -> tuple[str, ...]:
        """No login script gets the session's bytes, if it is run by our own shell."""
        script = shlex.quote(self._script(backend))
        login = f'exec "$(command -v bash || echo sh)" -l -c {script} sh "$PATH" "$@"'
        shell = f"exec 7<&0 </dev/null; {login}"
        if self.host is None:
            return "sh", "-c", shell, "sh"
        return "ssh", *self.ssh, *_SSH, "--", self.host, _for_any_shell(shell)

    def _script(self, backend: str) -> str:
        cards = "ask" if self.job is None else "some" if self.has_gpus else "none"
        variables = {"python": self.python or "", "cards": cards, **_installation(backend)}
        before = " && ".join(f"eval {shlex.quote(code)}" for code in self.before)
        start = 'exec "$@" <&7 7<&-'
        if self.job is not None:
            srun = shlex.join(["srun", "--job-name=kerasfleet", *self.job, *_ONE_TASK])
            start = f'say submitted; watched 7 {srun} "$@"'
        assignments = " ".join(f"{name}={shlex.quote(its)}" for name, its in variables.items())
        text = Path(__file__).with_name("start.sh").read_text(encoding="utf-8")
        lines = (line.strip() for line in text.splitlines())
        return "\n".join(
            [
                f"before() {{ {before or ':'}; ended=$?; {assignments}; return $ended; }}",
                f"start() {{ {start}; }}",
                *(line for line in lines if line and not line.startswith("#")),
            ]
        )


def _installation(backend: str) -> dict[str, str]:
    """The variables of `start.sh` that give the far machine this session's versions."""
    packages = [backend, "numpy", *(["jaxlib"] if backend == "jax" else [])]
    own, *others = (f"{name}=={importlib.import_module(name).__version__}" for name in packages)
    python = "{}.{}".format(*sys.version_info)
    extras = importlib.metadata.metadata("jax").get_all("Provides-Extra") if others[1:] else None
    return {
        "backend": backend,
        "version": own.partition("==")[2],
        "others": " ".join(others),
        "python_version": python,
        "name": "-".join([own, *others, "python", python]).replace("==", "-"),
        "cuda12": "cuda12" if backend == "jax" else "and-cuda",
        "cuda13": "cuda13" if "cuda13" in (extras or ()) else "",
    }


def _for_any_shell(code: str) -> str:
    """ssh hands a command to the user's own shell, and csh and fish do not quote as sh does."""
    plain = re.sub(rb"[^\w ./=:;,-]", lambda byte: b"\\%03o" % byte[0][0], code.encode()).decode()
    return f"""exec sh -c 'eval "$(printf "{plain}")"' sh"""
