import numpy as np
import pytest
from factories import write_kitti_dataset
from PIL import Image

from advdet.data.datasets.kitti import read_kitti
from advdet.data.entry import Modality
from fusion_tf.data.frame_cache import FORMAT, FrameCache


@pytest.fixture
def kitti_root(tmp_path):
    return write_kitti_dataset(tmp_path / "kitti")


def populate_cache(kitti_root, modality=Modality.POINT_CLOUD):
    dataset = read_kitti(kitti_root, ["val"])
    cache = FrameCache(dataset, (32, 32), modality, kitti_root.parent / "cache")
    cache.populate()
    return cache


def test_cache_detects_changed_last_point(kitti_root):
    points = np.tile(np.float32([5, 1.5, 0, 1]), (1000, 1))
    for depth in 10, 20:
        points[-1] = depth, 0, 0, 1
        points.tofile(kitti_root / "training/velodyne/000007.bin")
        assert populate_cache(kitti_root).load_depth_sample(0).maps[..., 0].max() == depth


def test_cache_detects_changed_image_of_equal_size(kitti_root):
    path, sizes = kitti_root / "training/image_2/000007.png", set()
    for color in (1, 2, 3), (4, 5, 6):
        Image.new("RGB", (40, 30), color).save(path, compress_level=0)
        sizes.add(path.stat().st_size)
        assert populate_cache(kitti_root).load_frame(0).sample.image.getpixel((0, 0)) == color
    assert len(sizes) == 1


def test_delete_files_removes_files_of_every_modality_and_version(kitti_root, tmp_path):
    caches = [populate_cache(kitti_root, modality) for modality in Modality]
    (tmp_path / "cache/1-64x64").mkdir()
    for name in "0123456789abcdef-lidar.npz", ".partial-0123456789abcdef.npz", ".lock":
        (tmp_path / "cache/1-64x64" / name).touch()
    caches[0].delete_files()
    assert not (tmp_path / "cache").exists()


def test_delete_files_keeps_other_files(kitti_root, tmp_path):
    cache = populate_cache(kitti_root)
    (tmp_path / "cache/mine").mkdir()
    names = "notes.txt", f"{FORMAT}-32x32/maps.npz", "mine/0123456789abcdef.npz"
    paths = {tmp_path / "cache" / name for name in names}
    for path in paths:
        path.touch()
    cache.delete_files()
    assert {path for path in (tmp_path / "cache").rglob("*") if path.is_file()} == paths
