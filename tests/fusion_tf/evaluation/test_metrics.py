from fusion_tf.evaluation.metrics import add_retained_ap


def test_add_retained_ap_divides_fault_ap_by_clean_ap_of_same_model():
    records = [
        {"model": "a", "budgets": {}, "ap": 0.5},
        {"model": "a", "budgets": {"image": 2}, "ap": 0.1},
        {"model": "a", "budgets": {}, "ap": 0.2, "fault": "beams"},
        {"model": "b", "budgets": {}, "ap": 0.0},
        {"model": "b", "budgets": {}, "ap": 0.2, "fault": "beams"},
    ]
    add_retained_ap(records)
    assert [record.get("kept") for record in records] == [None, None, 0.4, None, None]
