"""Prints the milliseconds of one sum over two processes on loopback, with no model around it.

No step of a cluster can take less. Both processes run this. Arguments: the backend, and the rank.
"""

from __future__ import annotations

import sys
import timeit
from collections.abc import Callable

import numpy as np

ADDRESSES = ["127.0.0.1:19733", "127.0.0.1:19734"]
GRADIENTS = np.zeros(3331, "f4")  # as many as the small model has
SUMS = 200  # in one compiled loop


def sums_on_tensorflow(rank: int) -> Callable[[], object]:
    import tensorflow as tf

    cluster = tf.train.ClusterSpec({"worker": ADDRESSES})
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        cluster, task_type="worker", task_id=rank, rpc_layer="grpc"
    )
    strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver)

    @tf.function
    def run() -> object:
        total = tf.constant(GRADIENTS)
        for _ in tf.range(SUMS):
            total = tf.raw_ops.CollectiveReduceV2(
                input=total,
                group_size=strategy.num_replicas_in_sync,
                group_key=1000,
                instance_key=1000,
                ordering_token=[],
                merge_op="Add",
                final_op="Id",
            )
        return total

    return run


def sums_on_jax(rank: int) -> Callable[[], object]:
    import jax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    jax.distributed.initialize(
        ADDRESSES[0],
        2,
        rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=ADDRESSES[0],
    )
    by_rows = NamedSharding(Mesh(np.array(jax.devices()), ("rows",)), PartitionSpec("rows"))
    parts = jax.make_array_from_process_local_data(by_rows, GRADIENTS[None])

    @jax.jit
    def run(parts: jax.Array) -> object:
        return jax.lax.fori_loop(0, SUMS, lambda _, total: (parts * total).sum(0), GRADIENTS)

    return lambda: jax.block_until_ready(run(parts))


if __name__ == "__main__":
    sums = {"tensorflow": sums_on_tensorflow, "jax": sums_on_jax}[sys.argv[1]](int(sys.argv[2]))
    print(1000 * np.median(timeit.repeat(sums, number=1, repeat=5)) / SUMS)
