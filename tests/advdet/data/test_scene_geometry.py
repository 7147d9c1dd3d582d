import numpy as np
import pytest
from factories import write_kitti_dataset
from hypothesis import given
from hypothesis import strategies as st

from advdet.data.datasets.kitti import read_kitti
from advdet.data.entry import Modality
from advdet.data.scene_geometry import DEFAULT_GROUND_PLANE, fit_ground_plane, normalize_plane
from advdet.errors import UserError


def compute_y_at_20_m(plane):
    """Return the y of the ground at z = 20 m."""
    return -(20 * plane[2] + plane[3]) / plane[1]


def test_fit_missing_plane_is_within_15_cm_of_kitti_planes(data_directory):
    entries = read_kitti(data_directory / "kitti", ["all"]).entries
    errors = [
        compute_y_at_20_m(
            geometry._replace(plane=None).fit_missing_plane(entry.load_point_cloud().points).plane
        )
        - compute_y_at_20_m(geometry.plane)
        for entry in entries
        if (geometry := entry.load_geometry()).plane is not None
    ]
    assert len(errors) == 13
    assert np.abs(errors).max() < 0.15


@given(st.floats(-0.04, 0.04), st.floats(-0.04, 0.04), st.floats(1.3, 2.0))
def test_fit_ground_plane_finds_sloping_road_among_outliers(slope_x, slope_z, offset):
    rng = np.random.default_rng(0)
    x, z = rng.uniform((-4, 4), (4, 40), (3000, 2)).T
    y = slope_x * x + slope_z * z + offset + rng.normal(0, 0.02, 3000)
    y[:1500] -= rng.uniform(0.1, 1.5, 1500)
    plane = fit_ground_plane(np.column_stack([x, y, z]))
    np.testing.assert_allclose(
        plane, normalize_plane(np.array([slope_x, -1, slope_z, offset])), atol=0.03
    )


def test_fit_ground_plane_returns_default_without_ground():
    wall = np.random.default_rng(0).uniform((-3, 1, 10), (3, 2, 10), (500, 3))
    for points in wall, wall[:0]:
        np.testing.assert_array_equal(fit_ground_plane(points), DEFAULT_GROUND_PLANE)


@pytest.mark.parametrize(
    "text", ["# Plane\nWidth 4\nHeight 1\n0 -1 0 1.7\n", "0,2,0,-3.4\r\n\r\n", "\ufeff0;-1;0;1.7"]
)
def test_plane_file_is_read_and_changes_only_3d_fingerprint(text, tmp_path):
    data = read_kitti(write_kitti_dataset(tmp_path), ["val"])
    before = [
        data.compute_fingerprint(modality) for modality in (Modality.POINT_CLOUD, Modality.BOXES_3D)
    ]
    (tmp_path / "training/planes").mkdir()
    (tmp_path / "training/planes/000007.txt").write_text(text)
    _, plane, cars = data.entries[0].load_geometry()
    np.testing.assert_allclose(plane, [0, -1, 0, 1.7])
    np.testing.assert_allclose(cars, [[1, 1.5, 9, 3.9, 1.6, 1.5, 0.1]])
    assert data.compute_fingerprint(Modality.POINT_CLOUD) == before[0]
    assert data.compute_fingerprint(Modality.BOXES_3D) != before[1]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("planes", ""),
        ("planes", "1 0 0 3"),
        ("planes", "0 -1 0 nan"),
        ("label_2", "Car 0 0 0 2 3 12 13 -1 -1 -1 -1000 -1000 -1000 -10"),
    ],
)
def test_geometry_error_names_malformed_file(name, text, tmp_path):
    path = write_kitti_dataset(tmp_path) / "training" / name / "000007.txt"
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    with pytest.raises(UserError, match=f"{name}/000007.txt"):
        read_kitti(tmp_path, ["val"]).compute_fingerprint(Modality.BOXES_3D)
