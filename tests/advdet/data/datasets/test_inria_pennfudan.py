import pytest
from dataset_factories import load_named_boxes, load_split
from factories import write_random_image

INRIA_ANNOTATION = """# PASCAL Annotation Version 1.00
Image filename : "Test/pos/crop1.png"
Image size (X x Y x C) : 40 x 30 x 3
Database : "The INRIA Rh\xf4ne-Alpes Annotated Person Database"
Objects with ground truth : 1 { "PASperson" }
# Top left pixel co-ordinates : (0, 0)
Center point on object 1 "PASperson" (X, Y) : (7, 5)
Bounding box for object 1 "PASperson" (Xmin, Ymin) - (Xmax, Ymax) : (2, 3) - (11, 22)
"""


@pytest.mark.parametrize("directory", ["Test", "test"])
def test_read_inria_decodes_latin_1_and_zero_based_corners(directory, tmp_path):
    write_random_image(tmp_path / directory / "pos/crop1.png")
    path = tmp_path / directory / "annotations/crop1.txt"
    path.parent.mkdir()
    path.write_text(INRIA_ANNOTATION, "latin-1", newline="\r\n")
    assert load_named_boxes(load_split(f"inria:{tmp_path}")) == [("person", [2, 3, 12, 23])]


def test_read_pennfudan_converts_one_based_corners(data_directory):
    assert load_named_boxes(load_split("pennfudan"))[0] == ("person", [159, 181, 302, 431])
