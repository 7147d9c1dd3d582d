"""The APM paper's tables as Markdown, with the measured and the published value in each cell."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from advdet.reporting.formatting import format_percent
from advdet.reporting.text_table import TextTable
from apm_tf.reporting import claims, published_results
from apm_tf.reporting.claims import ClaimResult, ClaimResults
from apm_tf.reporting.result_index import OBJECTS, PEOPLE, SETTING_NAMES, DefenseResultIndex

DEFENSE_HEADINGS = {
    "none": "Undefended",
    "roc": "ROC",
    "lgs": "LGS",
    "adv": "ADV",
    "apm": "APM",
    "apm-tv": "APM",
}
OPEN_MASK_ATTACK = "pgd:30:open=1"

type TableColumn = tuple[str, list[str]]  # heading and cells


class PaperTable(NamedTuple):
    """One of the paper's tables, and those of its claims that were measured."""

    table: TextTable
    claims: list[ClaimResult]


def build_paper_tables(index: DefenseResultIndex) -> Iterator[PaperTable]:
    """Yield each of the paper's tables that `index` has records for, in the paper's order."""
    for table_number, threat in enumerate(SETTING_NAMES, 1):
        if index.get_record(threat, "roc", "noise"):
            yield _build_defense_table(index, threat, table_number)
    for table_number, threat in enumerate(SETTING_NAMES, 3):
        if index.list_records(threat, "apm-tv"):
            yield _build_frequency_table(index, threat, table_number)
    apm_records = index.list_records(OBJECTS, "apm")
    if any("inference_ms" in record for record in apm_records):
        yield _build_time_table(index)
    if index.list_training_step_counts():
        yield _build_long_attack_table(index)
    if index.list_records(PEOPLE, "apm-fixed"):
        yield _build_tuning_table(index)
    if index.list_records(published_results.UNSEEN_THREAT_SCORES["2:1"][0], "apm"):
        yield _build_unseen_threat_table(index)
    if any("feature_distance" in record for record in apm_records):
        yield _build_feature_table(index)


def _build_defense_table(index: DefenseResultIndex, threat: str, table_number: int) -> PaperTable:
    attacks = [*_list_paper_attacks(threat), OPEN_MASK_ATTACK]
    columns = [_build_attack_column(attacks)]
    for defense, published in published_results.DEFENSE_SCORES[threat].items():
        columns += _build_defense_columns(index, threat, defense, attacks, published)
    title = f"Table {table_number}: defenses, on {SETTING_NAMES[threat]}"
    return _assemble_table(title, columns, claims.check_defense_claims(index, threat))


def _build_frequency_table(index: DefenseResultIndex, threat: str, table_number: int) -> PaperTable:
    attacks = _list_paper_attacks(threat)
    attacks += [*(f"{attack}:tv=0.01" for attack in attacks[2:]), OPEN_MASK_ATTACK]
    columns = [_build_attack_column(attacks)]
    for defense, (high, low) in published_results.FREQUENCY_SCORES[threat].items():
        columns += _build_defense_columns(index, threat, defense, attacks, high + low)
    title = f"Table {table_number}: high and low frequencies, on {SETTING_NAMES[threat]}"
    return _assemble_table(title, columns, claims.check_frequency_claims(index, threat))


def _build_time_table(index: DefenseResultIndex) -> PaperTable:
    row_labels = [
        f"{quantity}, on {setting_name}"
        for setting_name in SETTING_NAMES.values()
        for quantity in ("Inference, ms", "Training, min")
    ]
    columns = [("", row_labels)]
    for defense in published_results.DEFENSE_SCORES[OBJECTS]:
        cells = []
        for threat, published in published_results.TIMES.items():
            inference_ms, seconds = index.get_timings(threat, defense)
            published_ms, published_minutes = published.get(defense, (None, None))
            cells += [
                _format_cell(f"{inference_ms:.1f}" if inference_ms else None, published_ms),
                _format_cell(f"{seconds / 60:.1f}" if seconds else None, published_minutes),
            ]
        columns.append((DEFENSE_HEADINGS[defense], cells))
    return _assemble_table("Table 5: times", columns, claims.check_time_claims(index))


def _build_long_attack_table(index: DefenseResultIndex) -> PaperTable:
    training_step_counts = index.list_training_step_counts()
    step_counts = index.list_attack_step_counts(PEOPLE, f"apm-n{training_step_counts[0]}")
    attacks = ["clean", *(f"pgd:{step_count}" for step_count in step_counts)]
    published_step_counts = (None, *published_results.LONG_ATTACK_STEP_COUNTS)
    row_labels = [
        _format_cell(f"`{attack}`", step_count)
        for attack, step_count in zip(attacks, published_step_counts, strict=False)
    ]
    columns = [("Attack", row_labels)]
    for step_count, (published_step_count, published) in zip(
        training_step_counts, published_results.LONG_ATTACK_SCORES.items(), strict=False
    ):
        label = f"N = {_format_cell(str(step_count), published_step_count)}"
        for method, scores in published.items():
            cells = _format_scores(index, PEOPLE, f"{method}-n{step_count}", attacks, scores)
            columns.append((f"{DEFENSE_HEADINGS[method]}, {label}", cells))
    title = "Table 6: stronger attacks in training, on people"
    return _assemble_table(title, columns, claims.check_long_attack_claims(index))


def _build_tuning_table(index: DefenseResultIndex) -> PaperTable:
    attacks = ["clean", "noise", "pgd:10", "pgd:30"]
    columns = [_build_attack_column(attacks)]
    for threat, published in published_results.TUNING_SCORES.items():
        for label, (defense, scores) in zip(("Fixed", "Tunable"), published.items(), strict=True):
            cells = _format_scores(index, threat, defense, attacks, scores)
            columns.append((f"{label}, on {SETTING_NAMES[threat]}", cells))
    title = "Table 7: a fixed or a tunable detector"
    return _assemble_table(title, columns, claims.check_tuning_claims(index))


def _build_unseen_threat_table(index: DefenseResultIndex) -> PaperTable:
    attacks = ["pgd:50"]
    columns = [_build_attack_column(attacks)]
    for heading, (threat, score) in published_results.UNSEEN_THREAT_SCORES.items():
        columns.append((heading, _format_scores(index, threat, "apm", attacks, [score])))
    title = "Table 8: APM under unseen threats, on people"
    return _assemble_table(title, columns, claims.check_unseen_threat_claims(index))


def _build_feature_table(index: DefenseResultIndex) -> PaperTable:
    columns = [("Root mean square distance", ["Attacked from clean", "Masked from clean"])]
    for defense in "none", "apm":
        distances = index.get_feature_distances(defense)
        cells = [
            _format_cell(
                f"{distances[name]:.3f}" if name in distances else None,
                published if defense == "apm" else None,
            )
            for name, published in published_results.FEATURE_DISTANCE.items()
        ]
        columns.append((f"{DEFENSE_HEADINGS[defense]}, `pgd:30`", cells))
    title = "Section 4.6: features, on objects"
    return _assemble_table(title, columns, claims.check_feature_claims(index))


def _assemble_table(
    title: str, columns: Sequence[TableColumn], claim_results: ClaimResults
) -> PaperTable:
    header, cells = zip(*columns, strict=True)
    table = TextTable(title=title, header=header, rows=list(zip_longest(*cells, fillvalue="")))
    return PaperTable(table, list(filter(None, claim_results)))


def _list_paper_attacks(threat: str) -> list[str]:
    step_counts = published_results.ATTACK_STEP_COUNTS[threat]
    return ["clean", "noise", *(f"pgd:{step_count}" for step_count in step_counts)]


def _build_attack_column(attacks: Sequence[str]) -> TableColumn:
    return "Attack", [f"`{attack}`" for attack in attacks]


def _build_defense_columns(
    index: DefenseResultIndex,
    threat: str,
    defense: str,
    attacks: Sequence[str],
    published: Sequence[float],
) -> list[TableColumn]:
    """Return one column, or two for LGS, whose published scores are for transfer attacks."""
    heading = DEFENSE_HEADINGS[defense]
    if defense != "lgs":
        return [(heading, _format_scores(index, threat, defense, attacks, published))]
    transfers = [f"{attack}@none" if attack.startswith("pgd") else attack for attack in attacks]
    return [
        (f"{heading}, transfer", _format_scores(index, threat, defense, transfers, published)),
        (f"{heading}, adaptive", _format_scores(index, threat, defense, attacks, ())),
    ]


def _format_scores(
    index: DefenseResultIndex,
    threat: str,
    defense: str,
    attacks: Sequence[str],
    published: Sequence[float],
) -> list[str]:
    records = [index.get_record(threat, defense, attack) for attack in attacks]
    return [
        _format_cell(format_percent(record["ap50"]) if record else None, published_score)
        for record, published_score in zip_longest(records, published)
    ]


def _format_cell(measured: str | None, published: float | None) -> str:
    """Format as `measured *(published)*`, omitting either value that is None."""
    return " ".join(filter(None, (measured, None if published is None else f"*({published:,})*")))
