import numpy as np

from advdet.certification.candidate_cache import CandidateCache
from advdet.structures.boxes import Detections


def test_views_run_again_only_for_new_or_evicted_images():
    calls = []

    def detect_candidates(images):
        calls.append(images.item())
        return Detections(images, images, images)

    cache = CandidateCache(detect_candidates, max_bytes=2 * 3 * 4)  # two entries
    values = [1, 2, 1, 3, 1, 2]
    assert [cache(np.float32([value])).scores.item() for value in values] == values
    assert calls == [1, 2, 3, 2]
