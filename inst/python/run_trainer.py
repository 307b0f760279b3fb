"""The trainer process. Arguments: the session's process id, the socket, the feed's files."""

import os
import socket
import sys

from kerasfleet import posix


def main(parent: int, channel_fd: int, *feed_fds: int) -> None:
    posix.become_child(parent)
    posix.print_stacks_on_request()
    # TensorFlow imports Keras if it can, which would double the start-up time.
    sys.modules["keras"] = None  # type: ignore[assignment]

    from kerasfleet.channel import Channel, Pickled
    from kerasfleet.trainer.devices import claim_devices
    from kerasfleet.trainer.loop import Trainer

    channel = Channel(socket.socket(fileno=channel_fd), Pickled())
    Trainer(channel, feed_fds, claim_devices, on_close=lambda: os._exit(0)).serve()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
