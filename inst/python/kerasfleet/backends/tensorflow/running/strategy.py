"""The devices, their strategy, and each replica's copy of the program's state."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import tensorflow as tf

from kerasfleet.arrays.values import Copies, Role, spread
from kerasfleet.backends.running import Held
from kerasfleet.backends.tensorflow.host_views import array_of, assign, tensor_of
from kerasfleet.backends.tensorflow.running.devices import local_names
from kerasfleet.wire.protocol import Constant, Start, Table, Variable


def _join_cluster(start: Start) -> tuple[Any, tuple[str, ...]]:
    """The strategy that connects the trainers, and this trainer's devices under it."""
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec({"worker": list(start.peers)}),
        task_type="worker",
        task_id=start.rank,
        rpc_layer="grpc",
    )
    task, kind = f"/job:worker/replica:0/task:{start.rank}/device:", start.devices[0][:3]
    devices = tuple(f"{task}{kind}:{i}" for i in range(len(start.devices)))
    return tf.distribute.MultiWorkerMirroredStrategy(resolver), devices


def _on_host(tensors: list[Any]) -> Copies:
    return tuple(map(array_of, tensors))


class Strategy:
    """This trainer has the replicas from number `first` on, out of `total`."""

    def __init__(self, start: Start) -> None:
        self.in_cluster = bool(start.peers)
        self.rank = start.rank
        self.first = start.rank * len(start.devices)
        self.total = max(1, len(start.peers)) * len(start.devices)
        if self.in_cluster:
            self._strategy, self.devices = _join_cluster(start)
        else:
            # The program brings its own all-reduce, so the strategy's stays unused.
            self._strategy = tf.distribute.MirroredStrategy(
                local_names(start), cross_device_ops=tf.distribute.ReductionToOneDevice()
            )
            self.devices = tuple(self._strategy.extended.worker_devices)
        on_gpus = all(name.startswith("GPU") for name in start.devices)
        self.communication = "nccl" if start.nccl and on_gpus else "ring"
        self.deterministic = start.deterministic
        self.variables: dict[str, Variable] = {}
        self._copies: dict[str, list[Any]] = {}
        self._tables: list[Any] = []

    def run(self, function: Callable[[int], None]) -> None:
        """Traces `function` on each device, given the device's number."""
        if self.in_cluster:  # A cluster's strategy makes one replica of all a worker's CPUs.
            for number, device in enumerate(self.devices):
                with tf.device(device):
                    function(number)
            return

        def on_replica() -> None:
            context = tf.distribute.get_replica_context()
            function(int(tf.get_static_value(context.replica_id_in_sync_group)))

        self._strategy.run(tf.autograph.experimental.do_not_convert(on_replica))

    def capture(self, captured: Variable | Table | Constant) -> list[Any]:
        """What each replica passes for one captured input of a step."""
        if isinstance(captured, Constant):
            return [self._constant(captured, device) for device in self.devices]
        if isinstance(captured, Table):
            # Each replica gets its own, since replicas that share a resource would take turns.
            return [self._table(captured).resource_handle for _ in self.devices]
        self.variables[captured.key] = captured
        if captured.key not in self._copies:
            self._copies[captured.key] = [self._variable(captured, d) for d in self.devices]
        return [copy.handle for copy in self._copies[captured.key]]

    def first_copy(self, key: str) -> Any:
        return self._copies[key][0]

    def clear(self) -> None:
        self.variables, self._copies, self._tables = {}, {}, []

    def assign(self, values: Mapping[str, Copies]) -> None:
        """Takes this trainer's part of values that are for all replicas."""
        for key, copies in values.items():
            arrays = spread(copies, self.variables[key].role, self.total)
            self.write(key, arrays[self.first : self.first + len(self.devices)])

    def write(self, key: str, arrays: Copies) -> None:
        for copy, array in zip(self._copies[key], arrays, strict=True):
            with tf.device(copy.device):
                assign(copy, array)

    def read(self, keys: Iterable[str]) -> dict[str, Copies]:
        return {key: read() for key, read in self.hold(keys).items()}

    def hold(self, keys: Iterable[str]) -> Held:
        """TensorFlow copies a variable on its device if a step changes it while it is held."""
        held: Held = {}
        for key in keys:
            shared = self.variables[key].role is Role.SHARED
            values = list(map(tensor_of, self._copies[key][:1] if shared else self._copies[key]))
            held[key] = partial(_on_host, values)
        return held

    def _constant(self, constant: Constant, device: str) -> Any:
        with tf.device(device):
            return tf.identity(constant.value)

    def _variable(self, variable: Variable, device: str) -> Any:
        with tf.device(device):
            return tf.Variable(tf.zeros(variable.type.shape, variable.type.dtype), trainable=False)

    def _table(self, table: Table) -> Any:
        keys, values = (
            tf.constant(array, tf.string if array.dtype == object else None)
            for array in (table.keys, table.values)
        )
        with tf.device("CPU:0"):
            made = tf.lookup.experimental.MutableHashTable(
                keys.dtype,
                values.dtype,
                tf.zeros(values.shape[1:], values.dtype),
                experimental_is_anonymous=True,
            )
            made.insert(keys, values)
        self._tables.append(made)
        return made
