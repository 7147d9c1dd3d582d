from advdet.data.file_discovery import find_files


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).touch()


def test_run_directory_as_the_root_gives_its_images_without_its_figures(tmp_path):
    create_files(tmp_path, "run.flags", "journal/0", "figures/0-0.jpg", "pictures/a.png")
    assert find_files(tmp_path, (".jpg", ".png")) == [tmp_path / "pictures/a.png"]


def test_copied_flagfile_in_the_root_hides_no_image(tmp_path):
    create_files(tmp_path, "run.flags", "figures/a.jpg")
    assert find_files(tmp_path, (".jpg",)) == [tmp_path / "figures/a.jpg"]
