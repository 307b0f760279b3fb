"""All that needs POSIX: child processes, signals, shared memory and locks."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

AVAILABLE = sys.platform != "win32"

ENDING_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP) if AVAILABLE else ()
JOB_CONTROL_SIGNALS = (signal.SIGTSTP, signal.SIGCONT) if AVAILABLE else ()
_SESSION_SIGNALS = (signal.SIGINT, *ENDING_SIGNALS)
_PR_SET_PDEATHSIG = 1
_F_SETNOSIGPIPE = 73
_children: weakref.WeakSet[subprocess.Popen[bytes]] = weakref.WeakSet()


def spawn(
    command: Sequence[str], env: Mapping[str, str], log: IO[bytes] | int, fds: Sequence[int] = ()
) -> subprocess.Popen[bytes]:
    """Starts a child in which the signals meant for the session are blocked from the start.

    The child is outside R's process group. When processx fails to start a program, it later kills
    R's whole group, if R has a child in that group at the time.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _SESSION_SIGNALS)
    try:
        child = subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=fds,
            start_new_session=True,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    _children.add(child)
    return child


@contextlib.contextmanager
def deferring_ctrl_z() -> Iterator[None]:
    """Has Ctrl-Z only announced, as Python announces any signal, for `suspend_with_children`."""
    with contextlib.ExitStack() as stack:
        if all(signal.getsignal(number) is signal.SIG_DFL for number in JOB_CONTROL_SIGNALS):
            for number in JOB_CONTROL_SIGNALS:
                stack.enter_context(handling(number, lambda *_: None))
                signal.siginterrupt(number, False)  # By default, neither breaks off a system call.
        yield


def suspend_with_children() -> None:
    """Does what Ctrl-Z would if the children were in R's process group. Returns after `fg`."""
    signal_children(signal.SIGSTOP)
    with _keeping_handler(signal.SIGTSTP) as libc:
        libc.signal(signal.SIGTSTP, None)  # the default action
        signal.pthread_kill(threading.get_ident(), signal.SIGTSTP)
    signal_children(signal.SIGCONT)


def signal_children(number: int) -> None:
    for child in list(_children):
        child.send_signal(number)


def reap(child: subprocess.Popen[bytes], timeout: float = 30) -> None:
    """Kills a child and collects it, unless it is stuck inside a driver."""
    child.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(timeout)


def describe_ending(status: int | None) -> str:
    """Completes "The process ...", for one that no longer speaks."""
    if status is None:
        return "closed its connection"
    if status < 0:
        return f"was killed by {signal.Signals(-status).name}"
    return f"exited with status {status}"


def end_group(child: subprocess.Popen[bytes], grace: float) -> None:
    """Ends a child that leads a process group, and the rest of that. It has `grace` to tidy up."""
    for name in ("SIGTERM", "SIGCONT", "SIGKILL"):
        with contextlib.suppress(OSError):
            os.killpg(child.pid, getattr(signal, name)) if AVAILABLE else child.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(0 if name == "SIGTERM" else grace)


def spare_from_sigpipe(pipe: IO[bytes]) -> None:
    """Call this on the thread that writes. R's handler would raise an R error on that thread."""
    if sys.platform == "darwin":  # There the signal goes to the whole process.
        import fcntl

        fcntl.fcntl(pipe, _F_SETNOSIGPIPE, 1)
    elif AVAILABLE:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])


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


def interrupt_self() -> None:
    """As Ctrl-C would. On Windows, kill() would end the process."""
    if AVAILABLE:
        os.kill(os.getpid(), signal.SIGINT)
    else:
        signal.raise_signal(signal.SIGINT)


def print_stacks_on_request() -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2)


def request_stacks(child: subprocess.Popen[bytes]) -> None:
    child.send_signal(signal.SIGUSR2)


def shared_memory_file() -> IO[bytes] | None:
    """A file in memory that has no name, so that nothing can be left behind."""
    try:
        return tempfile.TemporaryFile(dir="/dev/shm", buffering=0) if AVAILABLE else None
    except OSError:
        return None


def temporary_file(mode: str = "w+b") -> IO[bytes]:
    """A file on disk that has no name. If Python's temporary folder is gone, it picks another."""
    if not os.path.isdir(tempfile.gettempdir()):
        tempfile.tempdir = None
    return tempfile.TemporaryFile(mode=mode, buffering=0)


def reserve(file: IO[bytes], offset: int, size: int) -> None:
    """Extends a file. A full disk is an OSError here, not a SIGBUS on a later write."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), offset, size)
    else:
        file.truncate(offset + size)


def free_mappings() -> int:
    """How many more stretches of memory this process may map. Only Linux has such a limit."""
    try:
        limit = int(Path("/proc/sys/vm/max_map_count").read_text())
        return limit - Path("/proc/self/maps").read_bytes().count(b"\n")
    except OSError:
        return sys.maxsize


def free_bytes(file: IO[bytes]) -> int:
    """The room on the file's disk. On Windows, only for a `temporary_file`."""
    if not AVAILABLE:
        try:
            return shutil.disk_usage(tempfile.gettempdir()).free
        except OSError:
            return 0
    stats = os.fstatvfs(file.fileno())
    return stats.f_bavail * stats.f_frsize


def is_under_nohup(number: int) -> bool:
    """Whether this is SIGHUP, and the process was started to outlast it."""
    return number == signal.SIGHUP and signal.getsignal(number) is signal.SIG_IGN


@contextlib.contextmanager
def handling(number: int, handler: Callable[[int, object], None]) -> Iterator[None]:
    """Handles a signal in Python, then puts back R's handler, which Python cannot see."""
    with _keeping_handler(number):
        before = signal.signal(number, handler)
        try:
            yield
        finally:
            signal.signal(number, signal.SIG_DFL if before is None else before)


@contextlib.contextmanager
def _keeping_handler(number: int) -> Iterator[ctypes.CDLL]:
    libc = ctypes.CDLL(None)
    native = ctypes.create_string_buffer(512)  # larger than any struct sigaction
    libc.sigaction(number, None, native)
    try:
        yield libc
    finally:
        libc.sigaction(number, native, None)


@contextlib.contextmanager
def locking(folder: Path) -> Iterator[Callable[[], bool]]:
    """Holds a folder's lock, if its file system has locks. Raises BlockingIOError if it is taken.

    It gives a function that tells whether the lock is still that of the folder at this path.

    A record lock ends with its process, and no fork inherits it. But it does not keep a
    process out of its own locks, so the process's open files are searched too.
    """
    path, file = folder.resolve() / ".kerasfleet-lock", None

    def is_held() -> bool:
        return file is not None and not file.closed and _is_at(file, path)

    with contextlib.ExitStack() as stack:
        try:
            if AVAILABLE:
                _refuse_if_open(path)
                file = stack.enter_context(path.open("ab"))
                _lock(file, path)
        except BlockingIOError:
            raise
        except OSError:
            pass  # A folder that is read-only, or cannot be locked, can still be used.
        try:
            yield is_held
        finally:
            with contextlib.suppress(OSError):
                if is_held():
                    path.unlink()


def _is_at(file: IO[bytes], path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except OSError:
        return False


def _refuse_if_open(path: Path) -> None:
    for name in os.listdir("/dev/fd") if path.exists() else ():
        try:
            is_open = os.path.samestat(os.fstat(int(name)), path.stat())
        except OSError:  # such as the descriptor by which the folder was listed
            continue
        if is_open:
            raise BlockingIOError


def _lock(file: IO[bytes], path: Path) -> None:
    import fcntl

    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except PermissionError:
        raise BlockingIOError from None
    if not _is_at(file, path):  # The lock's last holder has just removed this file.
        raise BlockingIOError


def sync_folder(path: Path) -> None:
    """Makes a renaming in a folder outlast a power cut, where the system can."""
    with contextlib.suppress(OSError):
        fd = os.open(path, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)
