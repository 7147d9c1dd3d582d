from advdet.evaluation import clean_comparison

BOXES = [(20 * index, 0, 20 * index + 10, 10) for index in range(4)]


def build_result(index, object_indices, clean_indices, attacked_indices, harm=0):
    """Each list of indices selects from `BOXES`."""
    clean, attacked = ([(*BOXES[i], 0, 0.9) for i in x] for x in (clean_indices, attacked_indices))
    result = {
        "place": index,
        "truth": [(*BOXES[i], 0, 0) for i in object_indices],
        "detections": attacked,
        "notes": {clean_comparison.CLEAN_DETECTIONS_KEY: clean, "harm": harm},
    }
    clean_comparison.add_lost_count(result)
    return result


def test_comparison_does_not_offset_lost_object_by_gained_one():
    result = build_result(0, [0, 1, 2], clean_indices=[0], attacked_indices=[1, 3, 3])
    assert clean_comparison.compare_boxes(result).lost_objects == [(*BOXES[0], 0, 0)]
    assert clean_comparison.describe_comparison(result, "a.png") == {
        "image": "a.png",
        "objects": 3,
        "lost": 1,
        "detected": 1,
        "false_positives": 2,
        "clean_detected": 1,
        "clean_false_positives": 0,
    }


def test_comparison_counts_objects_with_equal_boxes():
    result = build_result(0, [0, 0], clean_indices=[0], attacked_indices=[])
    assert len(clean_comparison.compare_boxes(result).lost_objects) == 1


def test_examples_rank_by_lost_objects_then_harm_then_ground_truth():
    results = [
        build_result(0, [], [], []),
        build_result(1, [0], [0], [0]),
        build_result(2, [0], [0], [0, 1, 2, 3], harm=3),
        build_result(3, [0], [0], [], harm=1),
    ]
    examples = clean_comparison.select_comparison_examples(results)
    assert [result["place"] for result in examples] == [3, 2, 1]
