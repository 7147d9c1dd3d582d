"""Devices, distribution strategies and workers. See docs/distributed.md."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace

import tensorflow as tf

from advdet.errors import UserError
from advdet.runtime.cluster import resolve_cluster

MAX_CPU_REPLICAS = 8
MAX_REPLICAS = 64


def has_accelerator() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


@dataclass(frozen=True)
class DistributedContext:
    """This process's role in a job.

    Attributes:
        strategy: Distributes training.
        evaluation_devices: The device of each thread that evaluates.
        worker_index: Worker 0, the chief, writes the run directory.
        worker_count: The number of processes in the job.
    """

    strategy: tf.distribute.Strategy
    evaluation_devices: tuple[str, ...]
    worker_index: int = 0
    worker_count: int = 1

    @property
    def is_chief(self) -> bool:
        return self.worker_index == 0

    def to_single_worker(self) -> DistributedContext:
        """Return the same devices, for work in which the other workers take no part."""
        return DistributedContext(self.strategy, self.evaluation_devices)

    def reserve_thread(self) -> DistributedContext:
        """Return a context whose evaluation leaves one of TensorFlow's threads free.

        A `tf.numpy_function` holds a thread. If it calls TensorFlow, it waits for another.
        """
        thread_count = tf.config.threading.get_inter_op_parallelism_threads() or _count_cores()
        return replace(self, evaluation_devices=self.evaluation_devices[: max(thread_count - 1, 1)])

    def synchronize_workers(self) -> None:
        if self.worker_count > 1:
            self.strategy.reduce("sum", self.strategy.run(lambda: tf.ones([])), axis=None).numpy()


def create_distributed_context(
    strategy: str = "mirrored", image_count: int | None = None
) -> DistributedContext:
    """Set up the devices. Once TensorFlow has run anything, its logical devices are fixed.

    Args:
        strategy: `mirrored`, `mirrored:N`, `single` or `multi_worker`.
        image_count: The most images that run at once, if known. They share the CPU's cores.

    Raises:
        UserError: `strategy` is unknown, or needs GPUs or a cluster that are missing.
    """
    with suppress(RuntimeError):
        if _count_cores() == 1:  # see `reserve_thread`
            tf.config.threading.set_inter_op_parallelism_threads(2)
    name, _, count = strategy.partition(":")
    if name == "multi_worker" and not count:
        return _join_workers()
    if strategy == "single":
        devices = _configure_gpus()[:1] or ("/CPU:0",)
        return DistributedContext(tf.distribute.MirroredStrategy(devices), devices)
    if name != "mirrored" or (count and not (count.isdecimal() and 0 < int(count) <= MAX_REPLICAS)):
        raise UserError(
            f"--strategy={strategy} is unknown; use mirrored, mirrored:N, single or multi_worker."
        )
    if has_accelerator():
        gpus = _configure_gpus()
        if count and int(count) > len(gpus):
            raise UserError(
                f"--strategy={strategy} needs {count} GPUs; this machine has {len(gpus)}."
            )
        gpus = gpus[: int(count or len(gpus))]
        return DistributedContext(tf.distribute.MirroredStrategy(gpus), gpus)
    return _mirror_cores(int(count) if count else None, image_count)


def count_intra_op_threads() -> int:
    """Return the number of threads that one operation on the CPU may use."""
    return tf.config.threading.get_intra_op_parallelism_threads() or _count_cores()


def _count_cores() -> int:
    return os.process_cpu_count() or 1


def _configure_gpus() -> tuple[str, ...]:
    """Turn memory growth on, and return the device names."""
    gpus = tf.config.get_visible_devices("GPU")
    with suppress(RuntimeError):
        for gpu in gpus:
            tf.config.experimental.set_memory_growth(gpu, True)
    return tuple(f"/GPU:{index}" for index in range(len(gpus)))


def _mirror_cores(replica_count: int | None, image_count: int | None) -> DistributedContext:
    """Create a replica per core: small operations gain little from intra-op threads."""
    replica_count = replica_count or min(_count_cores(), MAX_CPU_REPLICAS)
    with suppress(RuntimeError):
        if min(replica_count, image_count or replica_count) >= _count_cores():
            tf.config.threading.set_intra_op_parallelism_threads(1)
        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * replica_count
        )
    device_count = min(replica_count, len(tf.config.list_logical_devices("CPU")))
    strategy = tf.distribute.MirroredStrategy(
        [f"/CPU:{index}" for index in range(device_count)], tf.distribute.ReductionToOneDevice()
    )
    return DistributedContext(strategy, ("/CPU:0",) * replica_count)


def _join_workers() -> DistributedContext:
    role, devices = resolve_cluster(), _configure_gpus() or ("/CPU:0",)
    return DistributedContext(tf.distribute.MultiWorkerMirroredStrategy(), devices, *role)
