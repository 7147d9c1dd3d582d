import numpy as np

from advdet.certification.view_selection import CoverageSamples, select_views


def build_samples(objects, patches, weights):
    return CoverageSamples(np.array(objects), np.array(patches), np.float32(weights))


def count_covered(views, samples):
    rectangles, patches = np.array(views.rectangles)[:, None], samples.patch_extents
    covers = (rectangles[..., :2] <= patches[:, :2]) & (rectangles[..., 2:] >= patches[:, 2:])
    return covers.all(-1).any(0).sum()


def test_single_view_is_the_tightest_around_a_fixed_patch():
    samples = build_samples([[0.3, 0.2, 0.7, 0.8]], [[0.3, 0.4, 0.7, 0.6]], [1])
    ((left, top, right, bottom),) = select_views(samples, 1).rectangles
    assert (top, bottom) == (0.4, 0.6)
    assert left <= 0.3 < 0.7 <= right


def test_single_view_serves_the_heavier_of_two_conflicting_objects():
    objects = [[0, 0, 1, 0.5], [0, 0.5, 1, 1]]
    samples = build_samples(objects, [[0, 0.2, 1, 0.3], [0, 0.7, 1, 0.8]], [1, 3])
    assert select_views(samples, 1).rectangles == ((0, 0.7, 1, 0.8),)


def test_enough_views_cover_patches_at_random_positions():
    corners = np.random.default_rng(0).uniform(0, 0.8, (200, 2))
    samples = build_samples([[0, 0, 1, 1]] * 200, np.hstack([corners, corners + 0.2]), [1] * 200)
    assert count_covered(select_views(samples, 8), samples) == 200
