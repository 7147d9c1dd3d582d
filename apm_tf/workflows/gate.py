"""What `apm-tf evaluate` adds to the gate: the audit's checks, and certified recall."""

from collections.abc import Iterator
from operator import itemgetter

from advdet.errors import UserError
from advdet.reporting.gate import Gate, compare_score
from apm_tf.config import EvaluateConfig
from apm_tf.records import DefenseRecord
from apm_tf.workflows.case_builder import EvaluationCaseBuilder


def build_gate(
    config: EvaluateConfig, builder: EvaluationCaseBuilder
) -> Gate[DefenseRecord] | None:
    """Return the gate of `config`, or `None` if it sets no threshold.

    Raises:
        UserError: Certified recall is required of a defense that will not be certified.
    """
    min_certified_recall = config.min_certified_recall
    if min_certified_recall is not None and not builder.certifies_every_defense:
        raise UserError(
            "--min_certified_recall needs certify in --attacks, and only --defenses that have a "
            "certificate, such as certified."
        )

    def list_failures(record: DefenseRecord) -> Iterator[str]:
        if record["attack"] == "certify":
            yield from compare_score(
                "certified recall", record.get("certified_recall"), min_certified_recall
            )
        for check in record["audit"]["checks"] if "audit" in record else ():
            if not check["passed"]:
                yield f"the audit's check failed: {check['check']}"

    return Gate(config, itemgetter("defense"), list_failures) if config.has_gate else None
