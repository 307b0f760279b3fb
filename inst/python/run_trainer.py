"""The trainer process. Arguments: the session's process id, two sockets, the feed's files."""

import os
import socket
import sys

from kerasfleet.system import posix


def main(parent: int, channel_fd: int, side_fd: int, *feed_fds: int) -> None:
    posix.become_child(parent)
    posix.print_stacks_on_request()

    from kerasfleet.trainer.loop import serve
    from kerasfleet.wire.channel import Pickled, SocketChannel

    sockets = (socket.socket(fileno=fd) for fd in (channel_fd, side_fd))
    channel, side = (SocketChannel(each, Pickled()) for each in sockets)
    serve(channel, feed_fds, side, on_close=lambda: os._exit(0))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
