"""Which cluster this process is in, by TF_CONFIG or by Slurm's environment variables."""

from __future__ import annotations

import ipaddress
import json
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from kerasfleet.cluster.slurm_gpus import gpu_binding, share_a_card
from kerasfleet.cluster.slurm_lists import expand_counts, expand_nodes
from kerasfleet.cluster.slurm_task import runs_alone
from kerasfleet.r_protocol.errors import ArgumentError
from kerasfleet.r_protocol.settings import decoded_environment

LOOPBACK = "127.0.0.1"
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
    # Among the workers that divide this node's GPUs: this worker's place, and their number.
    neighbours: tuple[int, int] = (0, 1)
    crowd: int = 1  # the most workers that use the GPUs of any one node
    binding: str = ""  # how Slurm has bound the GPUs to the tasks, if it has

    @property
    def is_on_one_machine(self) -> bool:
        return self.hosts == {LOOPBACK}

    def on_loopback_if_possible(self) -> Cluster:
        if len(self.hosts) > 1 and not all(map(_is_loopback, self.hosts)):
            return self
        address = LOOPBACK, self.address[1]
        return replace(self, host=LOOPBACK, address=address, hosts=frozenset([LOOPBACK]))

    def shares_a_card(self, gpus: int, for_certain: bool = False) -> bool:
        """Whether two workers may share a card, if each node has as many `gpus` as this node."""
        if not self.binding:
            return self.crowd > gpus
        shares = share_a_card(self.binding, self.crowd)
        return not for_certain if shares is None else shares

    def share_of(self, gpus: Sequence[str]) -> Sequence[str]:
        place, count = self.neighbours
        each = len(gpus) // count
        if gpus and not each:
            return [gpus[place % len(gpus)]]
        return gpus[place * each : (place + 1) * each]


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def find_cluster(env: Mapping[str, str]) -> Cluster | None:
    source = "TF_CONFIG" if env.get("TF_CONFIG") else "Slurm's environment"
    try:
        if env.get("TF_CONFIG"):
            cluster = _from_tf_config(env)
        else:
            is_alone = int(env.get("SLURM_STEP_NUM_TASKS") or 1) <= 1 or runs_alone(env)
            cluster = None if is_alone else _from_slurm(env)
        return cluster and cluster.on_loopback_if_possible()
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise ArgumentError(
            f"{source} does not describe a cluster with this worker in it: {error}",
            'See `vignette("clusters")`, or unset it.',
        ) from None


def _from_tf_config(env: Mapping[str, str]) -> Cluster | None:
    config = json.loads(env["TF_CONFIG"])
    jobs, own = config.get("cluster", {}), config.get("task", {})
    tasks = [(job, i) for job in ("chief", "worker") for i in range(len(jobs.get(job, ())))]
    if len(tasks) < 2:
        return None
    if (task := (own.get("type"), int(own.get("index", -1)))) not in tasks:
        raise ValueError(f"its task {task} is no chief or worker of it.")
    # A job lists its addresses, or else has them under their numbers.
    addresses = [jobs[job][i if isinstance(jobs[job], list) else str(i)] for job, i in tasks]
    rank = tasks.index(task)
    hosts = [address.rpartition(":")[0].strip("[]") for address in addresses]
    address = hosts[0], int(addresses[0].rpartition(":")[2])
    neighbours = hosts[:rank].count(hosts[rank]), hosts.count(hosts[rank])
    crowd = max(Counter(hosts).values())
    if env.get("CUDA_VISIBLE_DEVICES"):
        neighbours, crowd = (0, 1), 1  # Whoever started the workers has divided the GPUs.
    job = " ".join(addresses)
    return Cluster(rank, len(tasks), hosts[rank], address, job, frozenset(hosts), neighbours, crowd)


def _from_slurm(env: Mapping[str, str]) -> Cluster:
    nodes = expand_nodes(env["SLURM_STEP_NODELIST"])
    counts = expand_counts(env["SLURM_STEP_TASKS_PER_NODE"])
    hosts = [node for node, count in zip(nodes, counts, strict=True) for _ in range(count)]
    first, host = nodes[0], env["SLURMD_NODENAME"]  # Slurm puts task 0 on the first node.
    job = f"{env['SLURM_JOB_ID']}.{env.get('SLURM_STEP_ID')}"
    port = int(
        env.get("KERASFLEET_PORT") or _SLURM_PORTS[zlib.crc32(job.encode()) % len(_SLURM_PORTS)]
    )
    neighbours = int(env["SLURM_LOCALID"]), hosts.count(host)
    crowd = max(Counter(hosts).values())
    rank = int(env["SLURM_PROCID"])
    cluster = Cluster(rank, len(hosts), host, (first, port), job, frozenset(hosts))
    if binding := gpu_binding(env):
        return replace(cluster, binding=binding, crowd=crowd)
    return replace(cluster, neighbours=neighbours, crowd=crowd)


def place_in_cluster(env: Mapping[str, str | bytearray]) -> dict[str, object]:
    """For fleet_rank() and fleet_size(), or the error for R to raise."""
    try:
        cluster = find_cluster(decoded_environment(env))
    except ArgumentError as error:
        return {"error": error.describe()}
    return {"rank": cluster.rank + 1, "size": cluster.size} if cluster else {"rank": 1, "size": 1}
