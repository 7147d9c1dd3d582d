"""The `fusion-tf` command line."""

from advdet.cli.main import Program, Workflow
from advdet.config.base import Config
from fusion_tf import config as configs


def import_workflow(config: Config) -> Workflow:
    """Import only what `config` needs: `report`, for one, runs without TensorFlow."""
    match config:
        case configs.RenderConfig():
            from fusion_tf.workflows.render import render_frames

            return render_frames
        case configs.FusionTrainConfig():
            from fusion_tf.workflows.train import train_model

            return train_model
        case configs.FusionRunConfig():
            from fusion_tf.workflows.evaluate import evaluate_models

            return evaluate_models
        case _:
            from fusion_tf.workflows.report import merge_fusion_runs

            return merge_fusion_runs


PROGRAM = Program("fusion-tf", configs.COMMAND_CONFIGS, import_workflow)
