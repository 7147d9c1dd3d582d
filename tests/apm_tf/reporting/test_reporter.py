import html
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from report_helpers import present_mutated_records, read_format_1_records, write_all_outputs

import apm_tf
from advdet.errors import UserError
from advdet.evaluation import comparison_figures
from advdet.runs.results_io import read_results, write_results
from advdet.utils import console
from apm_tf.reporting import reporter
from apm_tf.reporting.reporter import DefenseReporter

RECORD = {
    "detector": "demo",
    "data": "coco",
    "defense": "none",
    "attack": "pgd:30",
    "ap50": 0.5,
    "ap": 0.25,
    "images": 10,
    "ap50_interval": [0.412, 0.634],
}
CLASS_SCORES = {"objects": 8, "recall": 0.25, "ap50": 0.5}
COMPARISON = {
    "image": "street.png",
    "objects": 4,
    "lost": 2,
    "detected": 1,
    "false_positives": 5,
    "clean_detected": 3,
    "clean_false_positives": 0,
    "figures": ["figures/clean.jpg", "figures/attacked.jpg"],
}
FULL_RECORD = RECORD | {
    "threat": "per_object:size=0.4",
    "version": "9.8.7",
    "date": "2031-02-03",
    "seed": 41,
    "weights": "aaaa1111",
    "data_fingerprint": "bbbb2222.cccc",
    "image_size": [240, 320],
    "resize": "stretch",
    "truth": "labels",
    "objects": 8,
    "recall": 0.25,
    "per_class": {"person": CLASS_SCORES},
    "clean": {
        "recall": 0.875,
        "ap50": 0.9,
        "per_class": {"person": {"objects": 8, "recall": 0.875, "ap50": 0.9}},
    },
    "comparisons": [COMPARISON],
    "gate": {"passed": False, "failures": ["it is low"], "min_recall": 0.5, "min_ap50": None},
}


@pytest.fixture
def figure_directory(tmp_path):
    """A run directory with the figures of `COMPARISON`."""
    (tmp_path / "run/figures").mkdir(parents=True)
    for name, color in zip(COMPARISON["figures"], ("white", "black"), strict=True):
        Image.new("RGB", (8, 8), color).save(tmp_path / "run" / name)
    return tmp_path / "run"


@pytest.fixture(scope="module")
def stored_runs():
    return read_format_1_records()


@pytest.fixture(scope="module")
def audited_record(stored_runs):
    return next(record for record in stored_runs["audit"] if "audit" in record)


def render_page(directory, *records):
    return write_all_outputs(DefenseReporter(), directory, records)


def extract_text(page):
    """Return the visible text, with one space for each run of tags and whitespace."""
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page.partition("<body>")[2])).split())


def extract_sections(page):
    """Return the text under each third-level heading, in the page's order."""
    _, *parts = re.split(r"<h3>(.*?)</h3>", page)
    pairs = zip(parts[::2], parts[1::2], strict=True)
    return {heading: extract_text(f"<body>{content}") for heading, content in pairs}


def test_report_orders_sections_for_reviewer(figure_directory):
    assert list(extract_sections(render_page(figure_directory, FULL_RECORD))) == [
        "Verdict",
        "Provenance",
        "Results by class",
        "Recall against patch size",
        "Before and after the attack",
        "Technical details",
    ]


def test_report_shows_flag_strings_only_in_technical_details(figure_directory):
    text = extract_text(render_page(figure_directory, FULL_RECORD))
    summary, _, details = text.partition("Technical details")
    for flag_string in "pgd:30", "per_object", "[41.2, 63.4]":
        assert flag_string not in summary
        assert flag_string in details


def test_verdict_states_threat_scores_bound_and_gate(tmp_path):
    verdict = extract_sections(render_page(tmp_path, FULL_RECORD))["Verdict"]
    assert "40% of the object's shorter side" in verdict
    assert "Clean Worst attack Recall 87.5% 25.0% AP50 90.0% 50.0%" in verdict
    assert "Upper bound. The true robustness is at most this" in verdict
    assert "Gate failed. It requires recall of at least 50.0%." in verdict
    assert "gradient descent: it is low." in verdict


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"truth": "simulated"}, "The images are simulated. The scores do not predict"),
        ({"truth": "detector"}, "own clean output serves as truth. Clean scores are therefore"),
        ({"images": 9}, "Only 9 images were scored"),
        ({"split": "validation", "training": {}}, "from validation images"),
        ({"surrogate": "yolov3"}, "Weak upper bound. The true robustness may be far lower."),
        ({"attack": "clean"}, "No attack was run. This result says nothing about robustness."),
        ({"ap50": None, "recall": None}, "nothing was scored"),
        ({"gate": FULL_RECORD["gate"] | {"passed": True}}, "Gate passed."),
    ],
)
def test_verdict_states_limit_only_where_it_applies(fields, expected, tmp_path):
    assert expected in extract_sections(render_page(tmp_path, FULL_RECORD | fields))["Verdict"]
    assert expected not in extract_text(render_page(tmp_path, FULL_RECORD))


def test_provenance_lists_recorded_fields(tmp_path):
    record = FULL_RECORD | {"defense": "mask", "defense_weights": "dddd3333"}
    assert extract_sections(render_page(tmp_path, record))["Provenance"] == (
        "advdet version 9.8.7 Date (UTC) 2031-02-03 Seed 41 Detector demo Detector hash aaaa1111 "
        "Hash of mask dddd3333 Data coco, 10 images Data hash bbbb2222.cccc Objects 8 "
        "Ground truth the dataset's labels Input size 320 pixels wide, 240 high "
        "Resize mode stretch (the aspect ratio is not kept)"
    )


def test_class_table_lists_most_frequent_class_first(tmp_path):
    record = FULL_RECORD | {"per_class": {"car": CLASS_SCORES | {"objects": 1}}}
    record["per_class"] |= FULL_RECORD["per_class"]
    text = extract_sections(render_page(tmp_path, record))["Results by class"]
    assert "person none 8 87.5% 25.0% 90.0% 50.0% car none 1 n/a 25.0% n/a 50.0%" in text


@pytest.mark.parametrize("field", ["version", "date"])
def test_report_merges_versions_and_dates(field, tmp_path):
    page = render_page(tmp_path, FULL_RECORD, FULL_RECORD | {"attack": "noise", field: "other"})
    assert page.count("<h2>") == 1
    assert f"{FULL_RECORD[field]}, other" in page


def test_overview_links_each_setting(tmp_path):
    page = render_page(tmp_path, FULL_RECORD, FULL_RECORD | {"data": "voc", "recall": 0.125})
    assert re.findall(r'href="#(.*?)"', page) == re.findall(r'<section id="(.*?)"', page) != []
    assert "none 87.5 12.5 90.0 50.0 Upper bound; gate failed" in extract_text(page)


def test_comparison_has_counts_and_legend_colors(figure_directory):
    page = render_page(figure_directory, FULL_RECORD)
    assert (
        "Clean. Objects found: 3 of 4. False detections: 0. street.png "
        "Attacked. Objects found: 1 of 4. Lost: 2. False detections: 5."
    ) in extract_text(page)
    for name in "DETECTED", "FALSE_POSITIVE", "LOST":
        assert getattr(comparison_figures, f"{name}_COLOR") in page


def test_report_omits_comparison_outside_run_directory(figure_directory):
    shutil.copytree(figure_directory / "figures", figure_directory.parent / "private")
    names = ["../private/clean.jpg", "../private/attacked.jpg"]
    record = FULL_RECORD | {"comparisons": [COMPARISON | {"figures": names}]}
    assert "<img" not in render_page(figure_directory, record)


def test_report_links_figures_beyond_size_limit(figure_directory, monkeypatch):
    pair_size = sum(path.stat().st_size for path in figure_directory.glob("figures/*"))
    monkeypatch.setattr(reporter, "MAX_MAIN_FIGURE_BYTES", 2 * pair_size)
    page = render_page(figure_directory, *(FULL_RECORD | {"defense": f"d{i}"} for i in range(6)))
    sources = re.findall(r'<img loading="lazy" [^>]*src="(data:|[^"]*)', page)
    assert sources == ["data:"] * 4 + COMPARISON["figures"] * 4
    assert "8 images are not embedded" in page


def test_report_command_copies_comparison_figures(figure_directory, tmp_path, apm):
    write_results(figure_directory, [FULL_RECORD])
    apm("report", figure_directory, f"--out={tmp_path / 'merged'}")
    names = read_results(tmp_path / "merged")[0]["comparisons"][0]["figures"]
    assert [(tmp_path / "merged" / name).read_bytes() for name in names] == [
        (figure_directory / name).read_bytes() for name in COMPARISON["figures"]
    ]
    assert (tmp_path / "merged/report.html").read_text().count("data:image/jpeg") == 2


@pytest.mark.slow
def test_evaluate_without_output_directory_compares_without_file_names():
    (record,) = apm_tf.evaluate("simulated", "demo", attacks=["noise"], limit=2, strategy="single")
    clean_count = sum(comparison["clean_detected"] for comparison in record["comparisons"])
    assert record["clean"]["recall"] == clean_count / record["objects"] > 0
    assert "figures" not in json.dumps(record)


def test_size_chart_has_recall_at_absolute_sizes(audited_record, tmp_path):
    audit = audited_record["audit"] | {"recall_by_size": [[0, 0.9], [0.5, 0.6], [1.25, 0.1]]}
    page = render_page(tmp_path, audited_record | {"audit": audit, "threat": "per_image:size=40px"})
    assert "network input. Recall: 90.0% at 0, 60.0% at 20, 10.0% at 50. AP50: " in page


def test_size_chart_has_audit_result_at_threat_size(audited_record, tmp_path):
    audit = audited_record["audit"] | {"ap50_by_size": [[0.5, 0.9], [1, 0.8]]}
    page = render_page(tmp_path, audited_record | {"audit": audit, "ap50": 0.1})
    assert "90.0% at 40, 10.0% at 80." in page


def test_audit_shows_status_and_reason_of_each_check(audited_record, tmp_path):
    checks = [
        {"check": name, "status": status, "reason": f"Reason {name}.", "ap50": [0.1, 0.2]}
        | {"passed": status != "failed"}
        for name, status in zip("ABC", ("passed", "failed", "not applicable"), strict=True)
    ]
    record = audited_record | {"audit": audited_record["audit"] | {"checks": checks}}
    text = extract_text(render_page(tmp_path, record))
    assert "1 of 2 checks failed; 1 did not apply." in text
    assert (
        "A Reason A. passed 10.0 against 20.0 B Reason B. failed 10.0 against 20.0 "
        "C Reason C. not applicable A failed check"
    ) in text


def test_stored_audit_omits_what_it_lacks(audited_record, tmp_path):
    sections = extract_sections(render_page(tmp_path, audited_record | {"missed_share": 0.6}))
    assert "Recall not recorded 40.0% AP50 0.0% 0.0%" in sections["Verdict"]
    assert "version" not in sections["Provenance"]
    assert "Results by class" not in sections
    assert "recorded only AP50" in sections["Recall against patch size"]


def test_report_renders_published_results(tmp_path):
    paths = sorted(Path(__file__).parents[3].glob("results/apm-*/*/*/results.json"))
    records = [record for path in paths for record in read_results(path.parent)]
    assert len(records) > 100
    assert "Before and after" not in render_page(tmp_path, *records)


def test_terminal_table_fits_80_columns(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(console.output, "_width", 80)
    attack = "pgd:20:start=picture:step=0.01:blur=1:warp=60:open=3:backward=absent"
    records = [
        FULL_RECORD | {"defense": f"runs/masknet/hardened-{index}", "attack": attack}
        for index in range(8)
    ]
    DefenseReporter().write_report(tmp_path, records)
    lines = [line for line in capsys.readouterr().out.splitlines() if line[0] in "┃│"]
    assert max(map(len, lines)) == 80
    assert re.search(r"Recall ┃ AP50 \[95% interval\]", lines[0])
    assert sum(bool(re.search(r"25\.0 │ +50\.0 \[41\.2, 63\.4\]", line)) for line in lines) == 8


def test_reporter_does_not_import_tensorflow():
    code = "import sys, apm_tf.reporting.reporter; sys.exit('tensorflow' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_report_escapes_html_in_verdict_and_captions(figure_directory):
    record = FULL_RECORD | dict.fromkeys(("attack", "threat", "version", "resize"), "<i>")
    record["per_class"] = {"<i>": CLASS_SCORES}
    record["gate"] = record["gate"] | {"failures": ["<i>"]}
    record["comparisons"] = [COMPARISON | {"image": '"><i>'}]
    assert "<i>" not in render_page(figure_directory, record, record | {"data": "<i>"})


def test_check_records_refuses_unknown_status(audited_record):
    checks = [audited_record["audit"]["checks"][0] | {"status": "skipped"}]
    record = audited_record | {"audit": audited_record["audit"] | {"checks": checks}}
    with pytest.raises(UserError, match='"skipped"; expected one of "passed", "failed"'):
        DefenseReporter().check_records([record])


def test_report_renders_format_1_runs(stored_runs, tmp_path):
    assert len(stored_runs) == 17
    for records in stored_runs.values():
        page = render_page(tmp_path, *records)
        assert all(f"<b>{100 * record['ap50']:.1f}</b>" in page for record in records)


def test_report_escapes_html(tmp_path):
    page = render_page(tmp_path, RECORD | {"defense": "<i>a</i>", "data": "<i>", "notes": ["<i>"]})
    assert "<i>" not in page
    assert "&lt;i&gt;a" in page


@pytest.mark.parametrize("image_count", [9, 10])
def test_report_shows_intervals_from_ten_images(image_count, tmp_path, capsys):
    page = render_page(tmp_path, RECORD | {"images": image_count})
    for text in page, capsys.readouterr().out.replace(str(tmp_path), ""):
        assert ("[41.2, 63.4]" in text) == ("interval" in text) == (image_count == 10)


@pytest.mark.parametrize("field", ["threat", "detector", "weights"])
def test_report_separates_settings(field, tmp_path):
    assert render_page(tmp_path, RECORD, RECORD | {field: "other"}).count("<h2>") == 2


def test_table_files_use_ap_for_fusion_records(tmp_path):
    fusion_record = {key: value for key, value in RECORD.items() if key != "defense"}
    render_page(tmp_path, fusion_record | {"model": "late"}, RECORD)
    assert (tmp_path / "tables.md").read_text() == (
        "AP50 in percent: demo on coco, 10 images.\n\n"
        "| Attack | none |\n| --- | --: |\n| pgd:30 | 50.0 |\n\n"
        "AP in percent: coco, 10 images.\n\n"
        "| Attack | late |\n| --- | --: |\n| pgd:30 | 25.0 |\n"
    )


def test_headline_cites_attack_below_audit(audited_record, tmp_path):
    other_record = {key: value for key, value in audited_record.items() if key != "audit"}
    page = render_page(
        tmp_path, audited_record | {"ap50": 0.5}, other_record | {"attack": "pgd:7", "ap50": 0.25}
    )
    assert "AP50 50.0 under a quick audit of " in page
    assert "steps per image, but 25.0 under pgd:7." in page


def test_check_records_names_nested_field(audited_record):
    record = audited_record | {"audit": audited_record["audit"] | {"controls": {}}}
    with pytest.raises(UserError, match=r"no field 'audit\.controls\.clean'"):
        DefenseReporter().check_records([record])


@pytest.mark.slow
def test_accepted_mutations_render(audited_record, tmp_path, monkeypatch):
    monkeypatch.setattr("advdet.reporting.plots.encode_png", lambda figure: b"")
    assert present_mutated_records(DefenseReporter(), tmp_path, audited_record, []) > 20


@pytest.mark.slow
def test_accepted_mutations_of_full_record_render(figure_directory):
    assert present_mutated_records(DefenseReporter(), figure_directory, FULL_RECORD, []) > 20


def test_write_report_propagates_plotting_errors(audited_record, tmp_path, monkeypatch):
    monkeypatch.setattr("advdet.reporting.plots.encode_png", lambda figure: {}["bug"])
    with pytest.raises(KeyError, match="bug"):
        render_page(tmp_path, audited_record)
