"""All that needs POSIX: child processes, signals, shared memory and locks."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

AVAILABLE = os.name == "posix"

SCHEDULER_SIGNALS = (signal.SIGTERM, signal.SIGUSR1) if AVAILABLE else ()
_SESSION_SIGNALS = (signal.SIGINT, *SCHEDULER_SIGNALS)
_PR_SET_PDEATHSIG = 1


def spawn(
    command: Sequence[str], env: Mapping[str, str], log: IO[bytes], fds: Sequence[int] = ()
) -> subprocess.Popen[bytes]:
    """Starts a child that is deaf, from birth, to the signals meant for the session."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _SESSION_SIGNALS)
    try:
        return subprocess.Popen(
            command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log, pass_fds=fds
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def reap(child: subprocess.Popen[bytes], timeout: float = 30) -> None:
    """Kills a child and collects it, unless it is stuck inside a driver."""
    child.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(timeout)


def become_child(parent: int) -> None:
    """Run first in a child: leaves signals to the session, and dies with it."""
    for number in _SESSION_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SESSION_SIGNALS)
    if sys.platform == "linux":
        # Unlike a closed pipe, this also ends a child that is stopped or stuck.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(0)


def print_stacks_on_request() -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2)


def request_stacks(child: subprocess.Popen[bytes]) -> None:
    child.send_signal(signal.SIGUSR2)


def shared_memory_file() -> IO[bytes] | None:
    """A file in memory that has no name, so that nothing can be left behind."""
    try:
        return tempfile.TemporaryFile(dir="/dev/shm", buffering=0)
    except OSError:
        return None


def reserve(file: IO[bytes], offset: int, size: int) -> None:
    """Extends a file. A full disk is an OSError here, not a SIGBUS on a later write."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), offset, size)
    else:
        file.truncate(offset + size)


def free_bytes(file: IO[bytes]) -> int:
    stats = os.fstatvfs(file.fileno())
    return stats.f_bavail * stats.f_frsize


@contextlib.contextmanager
def handling(number: int, handler: Callable[[int], None]) -> Iterator[None]:
    """Handles a signal in Python, then puts back R's handler, which Python cannot see."""
    libc = ctypes.CDLL(None)
    native = ctypes.create_string_buffer(512)  # larger than any struct sigaction
    libc.sigaction(number, None, native)
    before = signal.signal(number, lambda received, _frame: handler(received))
    try:
        yield
    finally:
        signal.signal(number, signal.SIG_DFL if before is None else before)
        libc.sigaction(number, native, None)


def lock_folder(path: Path) -> int | None:
    """A descriptor that holds a folder's lock until it is closed, or its process dies.

    Raises BlockingIOError if another holds it. None if the file system has no locks.
    """
    if not AVAILABLE:
        return None
    import fcntl

    # NFS only locks a file that is open for writing.
    for target, flags in ((path, os.O_RDONLY), (path / "lock", os.O_RDWR | os.O_CREAT)):
        fd = os.open(target, flags, 0o666)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(fd)
            if isinstance(error, BlockingIOError):
                raise
        else:
            return fd
    return None


def sync_folder(path: Path) -> None:
    """Makes a renaming in a folder outlast a power cut, where the system can."""
    with contextlib.suppress(OSError):
        fd = os.open(path, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)
