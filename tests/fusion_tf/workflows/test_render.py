import numpy as np
from factories import write_kitti_dataset

from advdet.data.datasets.simulated import WIDE_CAMERA, build_scene
from advdet.simulator.ray_casting import cast_rays
from advdet.simulator.scene_generator import FAR_DISTANCE_RANGES


def test_render_depth_matches_ray_casting(fusion, tmp_path):
    fusion("render", "--limit=1", f"--out={tmp_path}")
    maps = np.load(tmp_path / "test_000000.npz")
    hits = cast_rays(build_scene("test_000000", FAR_DISTANCE_RANGES), WIDE_CAMERA)
    true_depth = hits.distance * WIDE_CAMERA.directions[..., 0]
    is_near_point = maps["distance"] < 0.7
    assert is_near_point.mean() > 0.2
    assert np.median(np.abs(maps["depth"] / true_depth - 1)[is_near_point]) < 0.02
    assert (tmp_path / "test_000000.png").is_file()


def test_render_keeps_kitti_image_size(fusion, tmp_path):
    root = write_kitti_dataset(tmp_path / "kitti")
    fusion("render", f"--data=kitti:{root}", f"--out={tmp_path}/out")
    depth = np.load(tmp_path / "out/000007.npz")["depth"]
    assert (depth.shape, depth[15, 20], depth[15, 0]) == ((30, 40), 10, 5)


def test_render_rejects_data_without_lidar(fusion, tmp_path):
    root = write_kitti_dataset(tmp_path / "kitti")
    errors = fusion("render", f"--data=images:{root}", f"--out={tmp_path}/out", status=2)
    assert "has no LiDAR" in errors
