from advdet.reporting.remarks import list_remarks
from advdet.reporting.result_matrix import MatrixLayout, ResultMatrix


def list_remarks_by_attack(**fields_by_attack):
    records = [
        {"name": "m", "attack": attack, "images": 32} | fields
        for attack, fields in fields_by_attack.items()
    ]
    return list_remarks(ResultMatrix(records, MatrixLayout(column_field="name")))


def build_stall_fields(count):
    return {"stalled": count, "warnings": [f"stalled on {count}."]}


def test_remarks_merge_only_rare_stalls():
    remarks = list_remarks_by_attack(
        a=build_stall_fields(1), b=build_stall_fields(3), c={}, d=build_stall_fields(20)
    )
    assert remarks == [
        "m, d: stalled on 20.",
        "In 2 of the results, no attack step lowered the loss on up to 3 of the images; "
        "results.json has each count.",
    ]


def test_remarks_keep_other_warnings_of_rarely_stalled_record():
    remarks = list_remarks_by_attack(a={"stalled": 1, "warnings": ["stalled.", "diverged."]})
    assert remarks == ["m, a: stalled.", "m, a: diverged."]


def test_remarks_list_each_note_once():
    remarks = list_remarks_by_attack(a={"notes": ["One."]}, b={"notes": ["One.", "Two."]})
    assert remarks == ["One.", "Two."]


def test_remarks_count_unscored_images():
    assert list_remarks_by_attack(a={"unscored": 4}) == [
        "Images that a scored model was trained on are excluded: 4."
    ]
