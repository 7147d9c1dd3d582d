"""`report`."""

from advdet.structures.records import EvaluationRecord
from advdet.workflows.report import merge_runs
from fusion_tf.config import FusionReportConfig
from fusion_tf.reporting.reporter import FusionReporter


def merge_fusion_runs(config: FusionReportConfig) -> list[EvaluationRecord]:
    """Merge runs into the paper's tables and plots."""
    return merge_runs(config, FusionReporter())
