"""The launcher's own process, and what is written to it before any packet."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import io
import os
import subprocess
import sys
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from kerasfleet.far.packets import KEPT_TEXT, Packer, Stream, control
from kerasfleet.r_protocol.errors import LauncherError
from kerasfleet.system import posix
from kerasfleet.system.shortages import shortage_behind

_CORE = Path(__file__).parents[1]
# Python then reads and runs one line at a time, and no further. It loads nothing of the user's.
_ARGUMENTS = ("-I", "-B", "-u", "-q", "-i")
# Python 2 can read this too. After an error the prompt would go on, and take packets for code.
_FIRST_LINE = (
    "import os, sys; "
    "sys.excepthook = lambda _, error, __: (sys.stderr.write('%s\\n' % error), os._exit(1)); "
    "assert sys.version_info >= (3, 10), 'Python %s is older than 3.10.' % sys.version[:6]; "
    "exec({code!a}); boot(*{arguments!a}); os._exit(0)\n"
)
# A login script may read some lines. A Python that has lost its arguments reads all its input as
# one program, and would wait for the end of that, if the last line here did not stop it.
_OPENING = "\n" * 8 + _FIRST_LINE + "'\n"
_GRACE_SECONDS = 2.0


@functools.cache
def archive() -> bytes:
    """The core's code, and that of flatbuffers, which JAX needs for a step and does not bring."""
    spec = importlib.util.find_spec("flatbuffers")
    packages = [_CORE, *([Path(spec.origin).parent] if spec and spec.origin else [])]
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as file:
        for package in packages:
            for path in package.rglob("*.py"):
                file.writestr(path.relative_to(package.parent).as_posix(), path.read_bytes())
    return content.getvalue()


def opening(token: bytes, patience: float, env: Mapping[str, str]) -> bytes:
    """Has the far Python say hello, and read the `archive` that follows a line with the token.

    The far Python passes over all before that line, so these bytes may be sent more than once.
    """
    greeting = Packer(token).pack(Stream.CONTROL, 0, control("hello"))
    step = [env.get(name) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID")]
    arguments = greeting, len(archive()), token, patience, len(_ARGUMENTS), step
    code = (_CORE / "far" / "boot.py").read_text(encoding="utf-8")
    return _OPENING.format(code=code, arguments=arguments).encode()


class LauncherProcess:
    """It has no terminal, so Ctrl-C does not reach it, and it cannot ask for a password there."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str]) -> None:
        env = {name: value for name, value in env.items() if name != "SSH_ASKPASS"}
        with contextlib.ExitStack() as stack:
            self._log = stack.enter_context(posix.temporary_file("a+b"))
            try:
                self._process = subprocess.Popen(
                    [*command, *_ARGUMENTS],
                    env={**env, "SSH_ASKPASS_REQUIRE": "never"},
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=self._log,
                    start_new_session=True,
                    creationflags=getattr(subprocess, "DETACHED_PROCESS", 0),
                )
            except OSError as error:
                raise shortage_behind(error) or _not_started(command[0], error) from None
            stack.callback(posix.end_group, self._process, _GRACE_SECONDS)
            if posix.AVAILABLE:
                stack.callback(posix.reap, self._start_reaper())
            self._undo = stack.pop_all()
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        self.input, self.output = self._process.stdin, self._process.stdout

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def ending(self, timeout: float = _GRACE_SECONDS) -> str:
        """Waits a moment for the process to end by itself, and says how it has ended."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout)
        return posix.describe_ending(self._process.returncode)

    def log(self) -> bytes:
        """The end of its standard error."""
        self._log.seek(max(0, os.fstat(self._log.fileno()).st_size - KEPT_TEXT))
        return self._log.read()

    def close(self) -> None:
        self._undo.close()

    def _start_reaper(self) -> subprocess.Popen[bytes]:
        script = [sys.executable, "-I", "-S", str(_CORE.parent / "reap_launcher.py")]
        return posix.spawn(
            [*script, str(os.getpid()), str(self._process.pid)], os.environ, subprocess.DEVNULL
        )


def _not_started(program: str, error: OSError) -> LauncherError:
    hint = 'Check its name and the PATH. Give each word apart, as in `c("ssh", "host", "python3")`.'
    if isinstance(error, FileNotFoundError):
        return LauncherError(f"The launcher's command `{program}` was not found.", hint)
    return LauncherError(
        f"The launcher's command `{program}` cannot be run: {error.strerror}.", hint
    )
