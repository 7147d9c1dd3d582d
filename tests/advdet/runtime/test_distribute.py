import os

import pytest
import tensorflow as tf

from advdet.runtime.distribute import create_distributed_context


def test_single_sets_memory_growth_and_uses_first_gpu(monkeypatch):
    calls = []
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: ["first", "second"])
    monkeypatch.setattr(tf.config.experimental, "set_memory_growth", lambda *a: calls.append(a))
    monkeypatch.setattr(tf.distribute, "MirroredStrategy", tuple)
    context = create_distributed_context("single")
    assert context.strategy == context.evaluation_devices == ("/GPU:0",)
    assert calls == [("first", True), ("second", True)]


@pytest.mark.parametrize(("image_count", "expected"), [(None, [1]), (2, [1]), (9, [1]), (1, [])])
def test_operations_use_threads_only_if_cores_would_be_idle(monkeypatch, image_count, expected):
    thread_counts = []
    monkeypatch.setattr(os, "process_cpu_count", lambda: 2)
    monkeypatch.setattr(
        tf.config.threading, "set_intra_op_parallelism_threads", thread_counts.append
    )
    context = create_distributed_context("mirrored", image_count)
    assert thread_counts == expected
    assert len(context.evaluation_devices) == 2
