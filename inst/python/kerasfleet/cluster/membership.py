"""Which cluster this process is in, by TensorFlow's resolvers."""

from __future__ import annotations

import os
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import tensorflow as tf
from tensorflow.python.distribute.cluster_resolver.slurm_cluster_resolver import expand_hostlist

from kerasfleet.cluster.slurm_gpus import gpu_binding, may_share_a_card
from kerasfleet.cluster.slurm_task import runs_alone
from kerasfleet.errors import ArgumentError

_SLURM_PORTS = range(20000, 32000)  # below those that Linux gives to outgoing connections


@dataclass(frozen=True)
class Cluster:
    """`rank` counts from 0. The workers meet at the first one's `address`."""

    rank: int
    size: int
    host: str
    address: tuple[str, int]
    job: str  # the same on all workers, and on no other job's
    hosts: frozenset[str]
    neighbours: tuple[int, int] = (0, 1)  # its place among, and the number of, those on its GPUs
    crowd: int = 1  # the most workers that divide the GPUs of any one node
    bound_to_same_card: bool = False

    def shares_a_card(self, gpus: int) -> bool:
        """Whether any two workers do, if each node has as many `gpus` as this one."""
        return self.bound_to_same_card or self.crowd > gpus

    def share_of(self, gpus: Sequence[str]) -> Sequence[str]:
        place, count = self.neighbours
        each = len(gpus) // count
        if gpus and not each:
            return [gpus[place % len(gpus)]]
        return gpus[place * each : (place + 1) * each]


def find_cluster(env: Mapping[str, str]) -> Cluster | None:
    # The resolvers read Python's copy of the environment, which misses what R has set.
    os.environ.update({k: v for k, v in env.items() if k.startswith(("TF_CONFIG", "SLURM"))})
    source = "TF_CONFIG" if env.get("TF_CONFIG") else "Slurm's environment"
    try:
        if env.get("TF_CONFIG"):
            return _from_tf_config(env)
        if int(env.get("SLURM_STEP_NUM_TASKS") or 1) <= 1 or runs_alone(env):
            return None
        return _from_slurm(env)
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
        raise ArgumentError(
            f"{source} does not describe a cluster with this worker in it: {error}",
            'See `vignette("clusters")`, or unset it.',
        ) from None


def _from_tf_config(env: Mapping[str, str]) -> Cluster | None:
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    jobs = resolver.cluster_spec().as_dict()
    tasks = [(job, i) for job in ("chief", "worker") for i in range(len(jobs.get(job, ())))]
    if len(tasks) < 2:
        return None
    if (task := (resolver.task_type, resolver.task_id)) not in tasks:
        raise ValueError(f"its task {task} is no chief or worker of it.")
    rank, addresses = tasks.index(task), [jobs[job][i] for job, i in tasks]
    hosts = [address.rpartition(":")[0].strip("[]") for address in addresses]
    address = hosts[0], int(addresses[0].rpartition(":")[2])
    neighbours = hosts[:rank].count(hosts[rank]), hosts.count(hosts[rank])
    crowd = max(Counter(hosts).values())
    if env.get("CUDA_VISIBLE_DEVICES"):
        neighbours, crowd = (0, 1), 1  # Whoever started the workers has divided the GPUs.
    job = " ".join(addresses)
    return Cluster(rank, len(tasks), hosts[rank], address, job, frozenset(hosts), neighbours, crowd)


def _from_slurm(env: Mapping[str, str]) -> Cluster:
    # Left to itself, the resolver calls nvidia-smi, and finds no tasks where there is no GPU.
    resolver = tf.distribute.cluster_resolver.SlurmClusterResolver(
        gpus_per_node=int(env["SLURM_STEP_NUM_TASKS"]), gpus_per_task=1, auto_set_gpu=False
    )
    hosts = [task.rpartition(":")[0] for task in resolver.cluster_spec().job_tasks("worker")]
    # The resolver sorts nodes by name, whereas Slurm puts task 0 on the first that it lists.
    first, host = expand_hostlist(env["SLURM_STEP_NODELIST"])[0], env["SLURMD_NODENAME"]
    job = f"{env['SLURM_JOB_ID']}.{env.get('SLURM_STEP_ID')}"
    port = int(
        env.get("KERASFLEET_PORT") or _SLURM_PORTS[zlib.crc32(job.encode()) % len(_SLURM_PORTS)]
    )
    neighbours = int(env["SLURM_LOCALID"]), hosts.count(host)
    crowd = max(Counter(hosts).values())
    cluster = Cluster(resolver.task_id, len(hosts), host, (first, port), job, frozenset(hosts))
    if binding := gpu_binding(env):
        return replace(cluster, bound_to_same_card=may_share_a_card(binding, crowd))
    return replace(cluster, neighbours=neighbours, crowd=crowd)


def place_in_cluster(env: Mapping[str, str]) -> dict[str, object]:
    """For fleet_rank() and fleet_size(), or the error for R to raise."""
    try:
        cluster = find_cluster(env)
    except ArgumentError as error:
        return {"error": error.describe()}
    return {"rank": cluster.rank + 1, "size": cluster.size} if cluster else {"rank": 1, "size": 1}
