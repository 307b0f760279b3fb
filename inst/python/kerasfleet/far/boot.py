"""The first code that a launcher's Python runs. The session types it at that Python's prompt."""

from __future__ import annotations

import os
import select
import sys
import tempfile


def boot(
    greeting: bytes, size: int, token: bytes, patience: float, added: int, step: list[str | None]
) -> None:
    """Says `greeting`, reads an archive of `size` bytes with the core, and runs the relay from it.

    The session has `added` so many arguments to the user's command. If it is in a Slurm `step`
    itself, that has its job's and its step's ids.
    """
    is_new_step = step != [os.environ.get(name) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID")]
    if is_new_step and os.environ.get("SLURM_PROCID", "0") != "0":
        return  # srun has started several tasks, and one is enough.
    assert os.name == "posix", "kerasfleet needs Linux or macOS here."
    assert not os.isatty(0), "The command must not open a terminal."
    incoming, outgoing = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # So nothing that is printed from now on gets among the packets.
    os.write(outgoing, greeting)

    def read(most: int) -> bytes:
        is_ready = select.select([incoming], [], [], patience)[0]
        return (is_ready and os.read(incoming, most)) or os._exit(0)

    seen, line = b"", b"\n%b\n" % token
    while line not in seen:
        seen = seen[-len(line) :] + read(4096)
    with tempfile.TemporaryFile(buffering=0) as archive:  # It has no name, so it cannot be left.
        archive.write(seen.partition(line)[2])
        while left := size - archive.tell():
            archive.write(read(left))
        sys.path.insert(0, f"/dev/fd/{archive.fileno()}")
        from kerasfleet.far.relay import Relay

        python = [sys.executable, *sys.orig_argv[1:-added]]
        Relay(incoming, outgoing, token, python, archive.fileno()).run(patience)
