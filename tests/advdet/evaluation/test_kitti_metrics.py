import numpy as np
import pytest
from factories import SIMULATED_NAMES

from advdet.data.dataset import DetectionDataset
from advdet.data.entry import DatasetEntry, KittiAnnotation
from advdet.evaluation.kitti_metrics import compute_kitti_r40

OBJECT_TYPES = (*SIMULATED_NAMES, "van", "person_sitting", "truck", "dontcare")
# MMDetection3D 1.4.0's KITTI evaluation of `generate_crowded_frames`, by class and level.
REFERENCE = [
    [0.5209928, 0.5803429, 0.6422573],
    [0.5451628, 0.6804709, 0.6509266],
    [0.2180846, 0.5113122, 0.545023],
]


def evaluate_frames(frames):
    entries = [
        DatasetEntry(str(index), index, None, kitti_annotations=annotations)
        for index, (annotations, _) in enumerate(frames)
    ]
    results = [
        {"place": index, "detections": detections} for index, (_, detections) in enumerate(frames)
    ]
    return compute_kitti_r40(results, DetectionDataset.from_entries(entries, SIMULATED_NAMES))


def generate_crowded_frames():
    """Cover every type and level, with overlaps, duplicates, wrong classes and borderline IoUs."""
    rng, frames = np.random.default_rng(0), []
    for _ in range(150):
        annotations, detections = [], []
        for type_index in rng.choice(7, rng.integers(12), p=(0.25, 0.2, 0.2, 0.1, 0.1, 0.05, 0.1)):
            corner = rng.uniform(0, 90, 2)
            box = np.concatenate([corner, corner + rng.uniform(18, 80, 2)])
            truncation, occlusion = (
                rng.choice([0, 0, 0.15, 0.3, 0.6]),
                rng.choice([0, 0, 0, 1, 2, 3]),
            )
            annotations.append(
                KittiAnnotation(OBJECT_TYPES[type_index], truncation, occlusion, box)
            )
            for rank in range(rng.choice([0, 1, 1, 1, 2, 3])):
                label = type_index % 3 if rng.random() < 0.9 else rng.integers(3)
                detections.append((*box + rng.normal(0, 2.5, 4), label, rng.random() / (1 + rank)))
        frames.append((annotations, detections))
    return frames


def test_r40_matches_mmdetection3d():
    aps = [list(levels.values()) for levels in evaluate_frames(generate_crowded_frames()).values()]
    np.testing.assert_allclose(aps, REFERENCE, atol=1e-6)


@pytest.mark.parametrize(("object_count", "expected"), [(1, 0), (21, 0.5), (41, 1), (100, 1)])
def test_r40_of_perfect_detector_needs_41_objects_to_reach_1(object_count, expected):
    box = (0, 0, 50, 30)
    aps = evaluate_frames(
        [
            ([KittiAnnotation("car", 0, 0, box)], [(*box, 0, 1 / (1 + index))])
            for index in range(object_count)
        ]
    )
    assert aps["car"] == {"easy": None, "moderate": expected, "hard": expected}


def test_r40_is_zero_without_detections():
    assert (
        evaluate_frames([([KittiAnnotation("car", 0, 0, (0, 0, 50, 50))], [])])["car"]["easy"] == 0
    )
