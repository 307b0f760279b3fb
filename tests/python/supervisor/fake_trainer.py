"""A trainer that notes how it was started, prints FAKE_LOG, and then aborts or hangs."""

import json
import os
import socket
import sys
import time

from kerasfleet.wire.channel import Pickled, SocketChannel

channel = SocketChannel(socket.socket(fileno=int(sys.argv[1])), Pickled())
start = channel.receive(30)[0]
with open(os.environ["FAKE_NOTES"], "a") as notes:
    p2p = "NCCL_P2P_DISABLE" not in os.environ
    print(json.dumps([len(start.devices), p2p, start.nccl, start.deterministic]), file=notes)
print("E0000 cuda_dnn.cc:8579] Unable to register cuDNN factory", file=sys.stderr, flush=True)
if not os.environ["FAKE_LOG"]:
    time.sleep(60)
print(os.environ["FAKE_LOG"], file=sys.stderr, flush=True)
os._exit(134)
