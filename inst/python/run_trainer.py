"""The trainer process. Arguments: the session's process id, the socket, the feed's files."""

import os
import socket
import sys

from kerasfleet import posix


def main(parent: int, channel_fd: int, *feed_fds: int) -> None:
    posix.become_child(parent)
    posix.print_stacks_on_request()

    from kerasfleet.channel import Channel, Pickled
    from kerasfleet.trainer.loop import serve

    channel = Channel(socket.socket(fileno=channel_fd), Pickled())
    serve(channel, feed_fds, on_close=lambda: os._exit(0))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
