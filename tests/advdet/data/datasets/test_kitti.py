import numpy as np
import pytest
from factories import write_kitti_dataset, write_random_image

from advdet.data.entry import Modality
from advdet.data.registry import TEST_SPLITS, TRAINING_SPLITS, load_dataset
from advdet.errors import UserError

# 400 points at x = 5 to 40 m in random order, then a reflectance, a ring index and two more values.
SCAN = np.random.default_rng(0).uniform(
    (5, -9, -2, 0, 0, 0, 0), (40, 9, 1, 1, 31, 1, 255), (400, 7)
)
SCAN = SCAN.astype("<f4")


def load_kitti(root, splits=TEST_SPLITS):
    return load_dataset(f"kitti:{root}", splits, ())


def test_read_kitti_projects_real_frame_to_known_values(data_directory):
    training = load_kitti(data_directory / "kitti", TRAINING_SPLITS)
    assert (len(training), len(load_kitti(data_directory / "kitti"))) == (17, 16)
    entry = training.entries[0]
    size, cloud = entry.load().image.size, entry.load_point_cloud()
    assert size == (1224, 370)
    assert ((cloud.pixels >= 0) & (cloud.pixels < size)).all(1).sum() == 20_285
    projected = cloud.calibration.project(np.array([[10.0, 0, 0], [20, 5, -1]]))
    expected = [[605.70, 425.05], [172.16, 212.76], [9.667, 19.665]]
    np.testing.assert_allclose(projected[:3], expected, atol=6e-3)


def test_read_kitti_counts_objects_of_real_frames(data_directory):
    all_annotations = [
        entry.load().annotations for entry in load_kitti(data_directory / "kitti", ["all"]).entries
    ]
    labels = np.concatenate(
        [annotations.labels[~annotations.crowd] for annotations in all_annotations]
    )
    assert np.bincount(labels).tolist() == [78, 24, 9]


def test_read_kitti_marks_van_and_dontcare_as_crowd(tmp_path):
    annotations = load_kitti(write_kitti_dataset(tmp_path)).entries[0].load().annotations
    assert annotations.labels.tolist() == [0, 0, 0, 1, 2]
    assert annotations.crowd.tolist() == [False, True, True, True, True]
    assert annotations.xyxy[0].tolist() == [2, 3, 12, 13]


@pytest.mark.parametrize(
    "reformat",
    [
        lambda text: "\ufeff" + text.replace("\n", " \r\n\r\n"),
        lambda text: text.replace(" ", "\t").upper(),
        lambda text: text.replace(" ", ", ").lower().rstrip(),
    ],
)
def test_read_kitti_ignores_separators_and_case_in_text_files(reformat, tmp_path):
    (before,) = load_kitti(write_kitti_dataset(tmp_path)).entries
    pixels = before.load_point_cloud().pixels
    for path in tmp_path.rglob("*.txt"):
        path.write_text(reformat(path.read_text()), newline="")
    (after,) = load_kitti(tmp_path).entries
    assert after.checksum == before.checksum
    np.testing.assert_array_equal(after.load_point_cloud().pixels, pixels)


def test_read_kitti_accepts_empty_label_and_point_files(tmp_path):
    write_kitti_dataset(tmp_path)
    for name in "label_2/000007.txt", "velodyne/000007.bin":
        (tmp_path / "training" / name).write_bytes(b"")
    (entry,) = load_kitti(tmp_path).entries
    assert (entry.load().annotations.xyxy.shape, entry.load_point_cloud().points.shape) == (
        (0, 4),
        (0, 3),
    )


@pytest.mark.parametrize(
    ("name", "corrupt", "cause"),
    [
        ("velodyne/000007.bin", lambda old: old[:-3], "truncated inside point 4"),
        ("calib/000007.txt", lambda old: old.replace(b"R0_rect", b"R1"), "lacks 'R0_rect'"),
        ("calib/000007.txt", lambda old: old[:-3], "Tr_velo_to_cam needs 12"),
        ("label_2/000007.txt", lambda old: old[:-9], "line 4"),
        ("label_2/000007.txt", lambda old: old.replace(b"Van", b"3"), "its type is '3'"),
        ("label_2/000007.txt", lambda old: old.replace(b"2 3 12 13", b"50 3 60 13"), "40 x 30"),
        ("label_2/000007.txt", lambda old: old.replace(b"2 3 12 13", b".1 .1 .3 .4"), "pixels"),
        ("calib/000007.txt", lambda old: old + b"P2: 9", "2 different lines for P2"),
        ("velodyne/000007.bin", lambda old: SCAN[:, :4].astype("<f8").tobytes(), "float32"),
    ],
)
def test_read_kitti_error_names_malformed_file(name, corrupt, cause, tmp_path):
    path = write_kitti_dataset(tmp_path) / "training" / name
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(UserError, match=f"{name}.*{cause}"):
        load_kitti(tmp_path).entries[0].load_point_cloud()


def test_read_kitti_never_selects_training_frames_by_test_list(tmp_path):
    (write_kitti_dataset(tmp_path) / "ImageSets/val.txt").rename(tmp_path / "ImageSets/test.txt")
    with pytest.raises(UserError, match=r"val\.txt does not exist"):
        load_kitti(tmp_path)
    with pytest.raises(UserError, match="no labels"):
        load_kitti(tmp_path, ["test"])


def move_path(root, source, destination):
    (root / destination).parent.mkdir(parents=True, exist_ok=True)
    (root / source).rename(root / destination)


@pytest.mark.parametrize("value_count", [3, 4, 5, 6, 7])
@pytest.mark.parametrize("point_count", [400, 399])
def test_point_cloud_is_read_with_any_value_count(value_count, point_count, tmp_path, capsys):
    path = write_kitti_dataset(tmp_path) / "training/velodyne/000007.bin"
    SCAN[:point_count, :value_count].tofile(path)
    points = load_kitti(tmp_path).entries[0].load_point_cloud().points
    np.testing.assert_array_equal(points, SCAN[:point_count, :3])
    assert (f"{value_count} values per point" in capsys.readouterr().err) == (value_count != 4)


def test_truncated_point_cloud_is_not_read_with_another_value_count(tmp_path):
    path = write_kitti_dataset(tmp_path) / "training/velodyne/000007.bin"
    SCAN[:, :4].ravel()[:1595].tofile(path)  # a multiple of 5
    with pytest.raises(UserError, match="truncated inside point 399"):
        load_kitti(tmp_path).entries[0].load_point_cloud()


def test_unknown_type_is_reported_and_treated_as_background(tmp_path, capsys):
    path = write_kitti_dataset(tmp_path) / "training/label_2/000007.txt"
    path.write_text(path.read_text().replace("Van", "barrier").replace("DontCare", "barrier"))
    assert load_kitti(tmp_path).entries[0].load().annotations.labels.tolist() == [0]
    assert "background: barrier (2)" in capsys.readouterr().err


@pytest.fixture
def tracking_root(tmp_path):
    """Two sequences of two frames. Frame 1 of sequence 1 has no objects and no point file."""
    directory = write_kitti_dataset(tmp_path / "object_layout") / "training"
    calibration = (directory / "calib/000007.txt").read_text()
    calibration = calibration.replace("R0_rect:", "R_rect").replace(
        "Tr_velo_to_cam:", "Tr_velo_cam"
    )
    box_3d = "1.5 1.6 3.9 1 1.5 9 0.1"
    files = {
        "calib/0000.txt": calibration,
        "calib/0001.txt": calibration,
        "label_02/0000.txt": f"0 4 Car 0 1 0 2 3 12 13 {box_3d}\n"
        f"1 5 Person 0 0 0 4 5 9 20 {box_3d}",
        "label_02/0001.txt": f"0 0 Cyclist 0 0 0 6 7 8 9 {box_3d}",
    }
    root = tmp_path / "tracking"
    for name, text in files.items():
        (root / "training" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "training" / name).write_text(text)
    for index, name in enumerate(["0000/000000", "0000/000001", "0001/000000", "0001/000001"]):
        write_random_image(root / f"training/image_02/{name}.png")
        path = root / f"training/velodyne/{name}.bin"
        path.parent.mkdir(parents=True, exist_ok=True)
        if index < 3:
            np.array([10 + index, 0, 0, 1], "<f4").tofile(path)
    return root


def test_tracking_layout_matches_labels_to_frames(tracking_root):
    actual = {
        entry.name: list(
            zip(*(column.tolist() for column in entry.load().annotations), strict=True)
        )
        for entry in load_kitti(tracking_root, ["all"]).entries
    }
    assert actual == {
        "0000/000000.png": [([2, 3, 12, 13], 0, False)],
        "0000/000001.png": [([4, 5, 9, 20], 1, True)],
        "0001/000000.png": [([6, 7, 8, 9], 2, False)],
        "0001/000001.png": [],
    }


def test_tracking_layout_matches_geometry_to_frames(tracking_root):
    dataset = load_kitti(tracking_root, ["all"])
    point_clouds = [entry.load_point_cloud() for entry in dataset.entries]
    assert [cloud.points[:, 0].tolist() for cloud in point_clouds] == [[10], [11], [12], []]
    assert point_clouds[0].pixels.tolist() == [[20, 15]]
    assert dataset.entries[0].load_geometry().cars.tolist() == [[1, 1.5, 9, 3.9, 1.6, 1.5, 0.1]]
    assert len(set(dataset.compute_entry_fingerprints(Modality.BOXES_3D))) == 4


def test_tracking_list_selects_sequences_and_frames(tracking_root):
    (tracking_root / "val.txt").write_text("0001\n0000/000001\n")
    names = [entry.name for entry in load_kitti(tracking_root).entries]
    assert names == ["0000/000001.png", "0001/000000.png", "0001/000001.png"]


def test_read_kitti_ignores_case_of_paths_and_split(tmp_path):
    expected = load_kitti(write_kitti_dataset(tmp_path)).compute_fingerprint(Modality.BOXES_3D)
    for path in sorted(tmp_path.rglob("*"), reverse=True):
        if path.suffix != ".png":  # the image's name is part of the fingerprint
            path.rename(path.with_name(path.name.upper()))
    dataset = load_kitti(tmp_path, ["Validation"])
    assert (dataset.compute_fingerprint(Modality.BOXES_3D), dataset.split) == (expected, "val")


@pytest.mark.parametrize(
    ("training_directory", "list_path", "root"),
    [
        ("training", "val.txt", ""),
        ("training", "training/ImageSets/val.txt", ""),
        ("training", "ImageSets/Main/val.txt", ""),
        ("training", "ImageSets/val.txt", "training"),
        ("object/training", "ImageSets/val.txt", ""),
        ("object/training", "ImageSets/val.txt", "object"),
        ("object/training", "object/ImageSets/val.txt", ""),
    ],
)
def test_split_list_is_found_at_any_usual_depth(training_directory, list_path, root, tmp_path):
    write_random_image(write_kitti_dataset(tmp_path) / "training/image_2/000008.png")
    move_path(tmp_path, "training", training_directory)
    move_path(tmp_path, "ImageSets/val.txt", list_path)
    assert [entry.name for entry in load_kitti(tmp_path / root).entries] == ["000007.png"]


@pytest.mark.parametrize("text", ["7", "000007.png\r\n", "000006, 000007"])
def test_split_list_accepts_numbers_and_file_names(text, tmp_path):
    (write_kitti_dataset(tmp_path) / "ImageSets/val.txt").write_text(text)
    assert [entry.image_id for entry in load_kitti(tmp_path).entries] == [7]


def test_split_list_error_names_unknown_item(tmp_path):
    (write_kitti_dataset(tmp_path) / "ImageSets/val.txt").write_text("000007\n8.0\n")
    with pytest.raises(UserError, match=r"val\.txt contains '8\.0'"):
        load_kitti(tmp_path)


def test_missing_split_lists_error_names_their_source(tmp_path):
    (write_kitti_dataset(tmp_path) / "ImageSets/val.txt").unlink()
    with pytest.raises(UserError, match=r"OpenPCDet.*--split=all"):
        load_kitti(tmp_path)


def test_unknown_split_error_names_existing_splits(tmp_path):
    with pytest.raises(UserError, match=r"val2\.txt does not exist.*one of: val, all"):
        load_kitti(write_kitti_dataset(tmp_path), ["val2"])


@pytest.mark.parametrize(("split", "label_source"), [("all", "labels"), ("test", "none")])
def test_read_kitti_records_split(split, label_source, tmp_path):
    write_random_image(write_kitti_dataset(tmp_path) / "testing/image_2/000000.png")
    dataset = load_kitti(tmp_path, [split.upper()])
    assert (len(dataset), dataset.split, dataset.label_source) == (1, split, label_source)


def test_empty_split_list_is_rejected(tmp_path):
    (write_kitti_dataset(tmp_path) / "ImageSets/val.txt").write_text("")
    with pytest.raises(UserError, match=r"val\.txt is empty"):
        load_kitti(tmp_path)
