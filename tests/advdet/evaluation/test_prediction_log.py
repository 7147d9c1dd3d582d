from concurrent.futures import ThreadPoolExecutor

from advdet.evaluation.prediction_log import PredictionLog

ROW = [1, 2, 3, 4, 0, 0.5]


def build_result(index, **values):
    return {"place": index, "truth": [], "detections": [ROW], "notes": values}


def list_indices(log):
    return [result["place"] for result in log]


def test_log_is_empty_without_directory(tmp_path):
    assert list(PredictionLog(tmp_path / "absent")) == []


def test_log_skips_truncated_line_and_duplicate_image(tmp_path):
    PredictionLog(tmp_path, 0).append(build_result(0))
    with (tmp_path / "worker-0.jsonl").open("a") as file:
        file.write('\n{"place": 1, "tru')
    PredictionLog(tmp_path, 0).append(build_result(1, worker=0))
    PredictionLog(tmp_path, 1).append(build_result(1, worker=1))
    assert list(PredictionLog(tmp_path, 0)) == [build_result(0), build_result(1, worker=0)]


def test_log_reads_every_worker(tmp_path):
    for index in range(4):
        PredictionLog(tmp_path, index % 2).append(build_result(index))
    assert list_indices(PredictionLog(tmp_path, 1)) == [0, 2, 1, 3]


def test_log_skips_excluded_indices(tmp_path):
    log = PredictionLog(tmp_path, excluded_indices=frozenset({1}))
    for index in range(3):
        log.append(build_result(index))
    assert list_indices(log) == [0, 2]
    assert list_indices(PredictionLog(tmp_path)) == [0, 1, 2]


def test_append_keeps_lines_of_concurrent_threads(tmp_path):
    log = PredictionLog(tmp_path)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(log.append, (build_result(i, text="x" * 20_000) for i in range(40))))
    assert sorted(list_indices(log)) == list(range(40))


def test_select_variant_replaces_only_logged_detections(tmp_path):
    log = PredictionLog(tmp_path)
    log.append(build_result(0, attacks={"pgd": []}))
    log.append(build_result(1, attacks={"noise": []}))
    log.append(build_result(2))
    variant_log = log.select_variant(("attacks", "pgd"))
    assert [result["detections"] for result in variant_log] == [[], [ROW], [ROW]]


def test_sum_values_counts_missing_value_as_zero(tmp_path):
    log = PredictionLog(tmp_path)
    log.append(build_result(0, hidden=2, stalled=True))
    log.append(build_result(1, hidden=3))
    totals = log.sum_values(["hidden", "stalled", "absent"])
    assert dict(totals) == {"hidden": 5, "stalled": 1, "absent": 0}


def test_summaries_follow_appended_results(tmp_path):
    log = PredictionLog(tmp_path)
    log.append(build_result(0, hidden=2, boxes=[ROW]))
    assert [summary["notes"] for summary in log.read_summaries()] == [{"hidden": 2, "boxes": None}]
    PredictionLog(tmp_path, 1).append(build_result(1, hidden=3))
    assert log.sum_values(["hidden"])["hidden"] == 5


def test_expand_summaries_returns_whole_results_in_given_order(tmp_path):
    log = PredictionLog(tmp_path, excluded_indices=frozenset({0}))
    for index in range(4):
        log.append(build_result(index, boxes=[ROW]))
    expected = [build_result(index, boxes=[ROW]) for index in (3, 1)]
    assert log.expand_summaries(log.read_summaries()[::-2]) == expected


def test_delete_files_keeps_other_files(tmp_path):
    (tmp_path / "notes.jsonl").touch()
    for worker_index in range(2):
        PredictionLog(tmp_path, worker_index).append(build_result(worker_index))
    PredictionLog(tmp_path).delete_files()
    assert [path.name for path in tmp_path.iterdir()] == ["notes.jsonl"]
