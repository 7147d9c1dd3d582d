"""The `apm-tf` command line."""

from advdet.cli.main import Program, Workflow
from advdet.config.base import Config
from apm_tf import config as configs


def import_workflow(config: Config) -> Workflow:
    """Import only what `config` needs: `report`, for one, runs without TensorFlow."""
    match config:
        case configs.DetectConfig() if str(config.data).lower().startswith("video:"):
            from apm_tf.workflows.detect_video import detect_in_video

            return detect_in_video
        case configs.DetectConfig() | configs.AttackConfig() | configs.EvaluateConfig():
            from apm_tf.workflows.evaluate import evaluate_defenses

            return evaluate_defenses
        case configs.TrainConfig():
            from apm_tf.workflows.train_defense import train_defense

            return train_defense
        case configs.PatchConfig():
            from apm_tf.workflows.train_patch import train_patch

            return train_patch
        case configs.FinetuneConfig():
            from apm_tf.workflows.finetune import finetune_detector

            return finetune_detector
        case configs.ExportConfig():
            from apm_tf.workflows.export import export_models

            return export_models
        case _:
            from apm_tf.workflows.report import merge_defense_runs

            return merge_defense_runs


PROGRAM = Program("apm-tf", configs.COMMAND_CONFIGS, import_workflow)
