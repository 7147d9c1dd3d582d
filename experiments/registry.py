"""The experiments by name. A new one is a function, an entry here and a line of `LISTING`."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from advdet.errors import UserError
from experiments import apm, apm_tables, fusion
from experiments.apm_tables import PAPER_SCALE, SMALL_SCALE, TABLES
from experiments.plan import ExperimentPlan

LISTING = """\
Usage: ./run_experiments.sh [NAME] [--dry_run] [--check] [--jobs=N] [--out=DIR] [--flag=value ...]

  default        Attack, train and evaluate on simulated scenes, with no download
  pedestrians    The same with yolo-fastest-xl on Penn-Fudan
  coco           The same on 80 + 80 images of $ADVDET_DATA/coco
  table1 ... table8, figure8, tables
                 The APM paper's, or all of them, at its own size: for GPUs
  table1-small ... table8-small, figure8-small, tables-small
                 Those at a size for two cores; tables-small writes docs/results.md's text
  table2-inria   Table 2 on INRIA with yolo-fastest-xl, and the certified defense: hours on CPUs
  retinanet-coco, retinanet-inria, retinanet-transfer
                 Tables 1 and 2 with RetinaNet, and its patches applied to YOLOv3: for GPUs
  retinanet      Train a small RetinaNet on simulated scenes, attack it and defend it
  detr           Audit pretrained in front of DETR, on Penn-Fudan
  patch          A printable universal patch against yolo-fastest-xl, on Penn-Fudan
  comparison     No defense, the paper's, SAC and pretrained, in one table
  audit          The figures of pretrained's model card
  pretrained     Train the bundled mask again
  certified      Train the bundled certified defense again
  sac            Train our reimplementation of SAC on the same images
  demo-detector  Train the bundled detector again
  fusion         A small camera-LiDAR study on simulated scenes, with no download
  fusion-study   The fusion paper's whole grid, on simulated scenes
  fusion-paper   That grid at the paper's size, on $ADVDET_DATA/waymo and kitti
  fusion-kitti   A check of the pipeline on a few real KITTI frames
  avod           A scaled-down AVOD on simulated scenes, without and with each adversary
  avod-paper     That at the paper's size, on $ADVDET_DATA/kitti
  redundant      How much each model uses its camera, and redundant under attack on one sensor
  findings       The fusion paper's six findings, under attacks with 50 steps and every objective
  balanced       Our adversarial training against each of the fusion paper's variants
  benchmark      Print the figures of docs/performance.md
  test           Run the tests, after installing PyTorch; other arguments go to pytest
  setup          Only create .venv; with --test, also install what the tests need

Results go to runs/NAME; tables of one size share runs/apm-paper or runs/apm-small.
Every command's flags and data are checked before the first starts. Finished runs are skipped.
  --dry_run      Print the commands instead of running them
  --check        Stop after the checks
  --jobs=N       How many commands run at the same time
  --flag=value   Goes to each command that has the flag"""

PARALLEL_JOB_COUNT = min(os.process_cpu_count() or 1, 4)  # for experiments sized for CPUs


@dataclass(frozen=True)
class Experiment:
    """An entry of `EXPERIMENTS`.

    Attributes:
        package: The package whose commands it runs.
        add_commands: Adds them to an empty plan.
        job_count: The default of `--jobs`.
        shared_directory: The default output directory in runs/, if not the experiment's name.
    """

    package: str
    add_commands: Callable[[ExperimentPlan], None]
    job_count: int = 1
    shared_directory: str | None = None


def _build_table_experiments() -> dict[str, Experiment]:
    selections = {name: [table] for name, table in TABLES.items()} | {"tables": [*TABLES.values()]}
    scales = ("", PAPER_SCALE, 1), ("-small", SMALL_SCALE, PARALLEL_JOB_COUNT)
    return {
        f"{name}{suffix}": Experiment(
            "apm_tf",
            partial(apm_tables.plan_tables, tables, scale),
            job_count,
            scale.config_directory,
        )
        for suffix, scale, job_count in scales
        for name, tables in selections.items()
    }


def _build_retinanet_experiment(table_name: str) -> Experiment:
    add_commands = partial(apm_tables.plan_retinanet_table, TABLES[table_name])
    return Experiment("apm_tf", add_commands, shared_directory="apm-retinanet")


EXPERIMENTS = {
    "default": Experiment("apm_tf", apm.plan_default),
    "pedestrians": Experiment("apm_tf", apm.plan_pedestrians),
    "coco": Experiment("apm_tf", apm.plan_coco),
    **_build_table_experiments(),
    "table2-inria": Experiment("apm_tf", apm.plan_inria_table, PARALLEL_JOB_COUNT),
    "retinanet-coco": _build_retinanet_experiment("table1"),
    "retinanet-inria": _build_retinanet_experiment("table2"),
    "retinanet-transfer": Experiment(
        "apm_tf", apm_tables.plan_retinanet_transfer, shared_directory=PAPER_SCALE.config_directory
    ),
    "retinanet": Experiment("apm_tf", apm.plan_retinanet),
    "detr": Experiment("apm_tf", apm.plan_detr),
    "patch": Experiment("apm_tf", apm.plan_patch),
    "comparison": Experiment("apm_tf", apm.plan_comparison),
    "audit": Experiment("apm_tf", apm.plan_audit),
    "pretrained": Experiment("apm_tf", apm.plan_defense_training),
    "certified": Experiment("apm_tf", apm.plan_certified_training),
    "sac": Experiment("apm_tf", apm.plan_defense_training),
    "demo-detector": Experiment("apm_tf", apm.plan_detector_training),
    "fusion": Experiment("fusion_tf", fusion.plan_small_study, PARALLEL_JOB_COUNT),
    "fusion-study": Experiment("fusion_tf", fusion.plan_simulated_study, PARALLEL_JOB_COUNT),
    "fusion-paper": Experiment("fusion_tf", fusion.plan_paper_study),
    "fusion-kitti": Experiment("fusion_tf", fusion.plan_kitti_check),
    "avod": Experiment("fusion_tf", fusion.plan_small_avod, PARALLEL_JOB_COUNT),
    "avod-paper": Experiment("fusion_tf", fusion.plan_paper_avod),
    "redundant": Experiment(
        "fusion_tf", fusion.plan_redundant, PARALLEL_JOB_COUNT, fusion.STUDY_DIRECTORY
    ),
    "findings": Experiment(
        "fusion_tf", fusion.plan_findings, PARALLEL_JOB_COUNT, fusion.STUDY_DIRECTORY
    ),
    "balanced": Experiment(
        "fusion_tf", fusion.plan_balanced, PARALLEL_JOB_COUNT, fusion.STUDY_DIRECTORY
    ),
}


def build_plan(name: str, output_directory: str | None = None) -> ExperimentPlan:
    """Return the plan of the experiment `name`, by default with its output in runs/.

    Raises:
        UserError: `name` is unknown, or it requires ADVDET_DATA and that is not set.
    """
    if not (experiment := EXPERIMENTS.get(name)):
        raise UserError(f"'{name}' is not an experiment; ./run_experiments.sh list names them.")
    output_directory = output_directory or f"runs/{experiment.shared_directory or name}"
    plan = ExperimentPlan(name, experiment.package, output_directory)
    experiment.add_commands(plan)
    return plan
