import pytest

from fusion_tf.reporting.result_index import PLAIN, ModelResults


@pytest.fixture
def model():
    rows = [(0.15, 10, 0.03), (0.3, 10, 0.07), (0.5, 10, 0.0), (0.2, 0, 0.01)]  # 0 steps is noise
    records = [
        {"budgets": {"lidar": epsilon}, "steps": step_count, "ap": ap}
        for epsilon, step_count, ap in rows
    ]
    return ModelResults("late", "late", PLAIN, records)


def test_find_record_selects_strongest_attack_within_paper_epsilon(model):
    assert model.find_record("lidar")["ap"] == 0.03


def test_find_record_returns_none_for_unmeasured_attack(model):
    assert model.find_record("image") is None
