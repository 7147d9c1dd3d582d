from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from apm_tf.audit.call_batcher import CallBatcher


def run_programs(programs):
    """Run a task for each list of keys. Return their results, and the batches in order."""
    batcher, batches = CallBatcher((1, 2, 4)), []

    def run_batch(key, arguments):
        batches.append((key, arguments))
        return [(key, argument) for argument in arguments]

    def run_program(index):
        return [batcher.call(key, partial(run_batch, key), index) for key in programs[index]]

    return batcher.run_tasks([partial(run_program, i) for i in range(len(programs))]), batches


@given(st.lists(st.text("abc", max_size=5), min_size=1, max_size=9))
def test_each_call_gets_its_result_from_repeatable_batches_of_allowed_size(programs):
    results, batches = run_programs(programs)
    assert results == [[(key, index) for key in keys] for index, keys in enumerate(programs)]
    assert {len(arguments) for _, arguments in batches} <= {1, 2, 4}
    assert run_programs(programs)[1] == batches


def test_largest_group_runs_first_and_others_wait_for_more_calls():
    assert run_programs(["b", "ab", "ab", "ab"])[1] == [
        ("a", [1, 2]),
        ("b", [0, 1]),
        ("b", [2]),
        ("a", [3]),
        ("b", [3]),
    ]


@pytest.mark.parametrize("failing_part", ["task", "batch"])
def test_exception_ends_every_task(failing_part):
    batcher = CallBatcher((1, 2))

    def raise_error(*_):
        raise ValueError(failing_part)

    def call_forever():
        while True:
            batcher.call("other", list, None)

    task = raise_error if failing_part == "task" else lambda: batcher.call("own", raise_error, 0)
    with pytest.raises(ValueError, match=failing_part):
        batcher.run_tasks([task, call_forever])
