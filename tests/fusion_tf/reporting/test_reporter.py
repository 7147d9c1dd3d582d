import pytest
from report_helpers import present_mutated_records, read_format_1_records, write_all_outputs

from advdet.errors import UserError
from fusion_tf.reporting.reporter import FusionReporter

PLAIN_MODEL = {"model": "a", "detector": "late", "adversary": "none", "adversary_budgets": []}
TRAINED_MODEL = {"model": "b", "detector": "late", "adversary": "joint", "adversary_budgets": [2]}
WORST_CASE = {"attack": "worst", "budgets": {"image": 2, "lidar": 0.3}, "objective": "worst"}


def build_record(model, ap, **fields):
    """Return a record under the paper's image attack, whose bootstrap samples all equal `ap`."""
    attack = {"attack": "image", "budgets": {"image": 2.0}, "steps": 10}
    scores = {"ap": ap, "ap_draws": [ap] * 3, "ap50": 0.9, "ap50_interval": [0.8, 1], "images": 10}
    return model | attack | scores | fields


def render_page(directory, *records):
    return write_all_outputs(FusionReporter(), directory, records)


def test_report_renders_format_1_runs(tmp_path):
    runs = [records for name, records in read_format_1_records().items() if "fusion" in name]
    assert len(runs) == 6
    for records in runs:
        page = render_page(tmp_path, *records)
        assert all(f"<td>{100 * record['ap']:.1f}</td>" in page for record in records)


def test_cross_channel_table_shows_change_from_plain_model(tmp_path):
    page = render_page(tmp_path, build_record(PLAIN_MODEL, 0.2), build_record(TRAINED_MODEL, 0.25))
    assert "<td>25.0 (+5.0)</td>" in page


def test_transfer_table_shows_white_box_ap(tmp_path):
    transfer = build_record(PLAIN_MODEL, 0.4, attack="image@b", made_on=TRAINED_MODEL)
    assert "<td>40.0 (20.0)</td>" in render_page(tmp_path, build_record(PLAIN_MODEL, 0.2), transfer)


@pytest.mark.parametrize(
    ("image_count", "expected"), [(10, "30.0, +10.0 [+10.0, +10.0]"), (9, "30.0, +10.0")]
)
def test_training_table_averages_runs(image_count, expected, tmp_path):
    models = (PLAIN_MODEL, 0.2), (TRAINED_MODEL, 0.25), (TRAINED_MODEL | {"model": "c"}, 0.35)
    records = [build_record(model, ap, images=image_count, **WORST_CASE) for model, ap in models]
    page = render_page(tmp_path, *records)
    assert "late, joint (2)" in page
    assert f"<td>{expected}</td>" in page


@pytest.mark.parametrize("image_count", [9, 10])
def test_report_shows_intervals_from_ten_images(image_count, tmp_path):
    page = render_page(tmp_path, build_record(PLAIN_MODEL, 0.2, images=image_count, **WORST_CASE))
    for text in "interval", "20.0 [20.0, 20.0]", "90.0 [80.0, 100.0]":
        assert (text in page) == (image_count == 10)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"defense": "none"}, "`apm-tf report`"),
        ({"detector": "yolo"}, "'detector' = \"yolo\"; expected one of rgb"),
        ({"made_on": {}}, "no field 'made_on.detector'"),
        ({"ap_draws": [0.1]}, "expected 3 values"),
    ],
)
def test_check_records_rejects_invalid_record(fields, expected):
    record = build_record(PLAIN_MODEL, 0.2)
    with pytest.raises(UserError, match=expected):
        FusionReporter().check_records([record, record | fields])


def test_accepted_mutations_render(tmp_path, monkeypatch):
    monkeypatch.setattr("fusion_tf.reporting.plots.encode_png", lambda figure: b"")
    fields = {"objective": "worst", "kept": 0.5, "r40": {"car": {"easy": 0.5}}, "truth": "labels"}
    record = build_record(TRAINED_MODEL, 0.3, made_on=PLAIN_MODEL, **fields)
    other_records = [build_record(PLAIN_MODEL, 0.2, **fields)]
    assert present_mutated_records(FusionReporter(), tmp_path, record, other_records) > 20
