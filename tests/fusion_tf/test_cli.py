import pytest
from factories import write_kitti_dataset
from fusion_factories import write_tiny_models


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """Models, and a KITTI frame whose point cloud is truncated."""
    directory = write_tiny_models(tmp_path_factory.mktemp("cli"))
    root = write_kitti_dataset(directory / "kitti")
    (root / "training/velodyne/000007.bin").write_bytes(b"cut off")
    return directory


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train --model=rgb --adversary=lidar", "reads the lidar"),
        ("train --adversary=all", "joint_car"),
        ("train --adversary=lidar@rgb", "reads the lidar"),
        ("train --init=depth --model=late", "its own type"),
        ("train --init=nowhere", "--init=nowhere is unknown"),
        ("train --init=early --width=1", "--width"),
        ("train --init_share=0.5", "--init_share needs"),
        ("train --steps=1 --epochs=1", "not both"),
        ("train --image_size=100", "multiple of 32"),
        ("train --image_size=big", "640x192"),
        ("train --data=images:kitti", "needs labels"),
        ("train --model=avod --init=rgb", "only from an avod run"),
        ("train --model=avod --init=tiny.cfg", "only from an avod run"),
        ("train --model=avod --depth=1", "--depth does not apply with avod"),
        ("train --cell=0.1", "--cell does not apply with early"),
        ("train --model=avod --area=80", "80x70"),
        ("train --model=avod --area=400x70 --cell=0.02", "4096 cells"),
        ("evaluate", "--models"),
        ("evaluate --models=kitti", "model.npz does not exist"),
        ("evaluate --models=rgb --data=images:kitti", "need labels"),
        ("attack --model=rgb --attack=lidar", "reads the lidar"),
        ("detect --model=early --data=images:kitti", "has no LiDAR"),
        ("detect --model=early --data=kitti:kitti", "000007.bin"),
    ],
)
def test_user_error_prints_one_line_and_leaves_no_manifest(
    command, message, fusion, workspace, monkeypatch, tmp_path
):
    monkeypatch.chdir(workspace)
    assert message in fusion(*command.split(), f"--out={tmp_path}", status=2).splitlines()[-1]
    assert not (tmp_path / "run.flags").exists()
