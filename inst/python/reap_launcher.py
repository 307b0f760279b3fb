"""Ends a launcher if the session is killed. Arguments: the process ids of those two.

A launcher that has reached its machine ends once its input closes. But one that waits in a queue,
or on a dead network, does not read that.
"""

import contextlib
import os
import signal
import sys
import time


def main(session: int, launcher: int) -> None:
    while os.getppid() == session:
        time.sleep(0.2)
    with contextlib.suppress(OSError):
        for number in (0, signal.SIGTERM, signal.SIGCONT, signal.SIGKILL):
            os.killpg(launcher, number)
            time.sleep(0.5)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
