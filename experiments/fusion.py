"""The `fusion-tf` experiments. Their flagfiles are in configs/, by default under their name.

A model is named TYPE, or TYPE-VARIANT after adversarial training. Among independent commands the
slowest come first, so that parallel jobs end at about the same time.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

from experiments.plan import ExperimentCommand, ExperimentPlan, Flags


class EpsilonGrid(NamedTuple):
    image: Sequence[float]  # 8-bit levels
    lidar: Sequence[float]  # meters


_YOLO_TYPES = ("late", "early", "depth", "rgb")
_PAPER_ADVERSARIES = ("joint", "joint_car", "lidar", "lidar_car", "image", "car")
_ALL_VARIANTS = (
    *(
        f"{name}-{variant}"
        for name in ("late", "early")
        for variant in (*_PAPER_ADVERSARIES, "control")
    ),
    *("early-blackbox", "depth-lidar", "depth-lidar_car", "rgb-image", "rgb-car"),
)
# The models on which each model's attacks are scored.
_ALL_TRANSFERS = {
    "rgb": ["early", "late"],
    "depth": ["early", "late"],
    "late": ["early", "early-blackbox"],
    "early": ["late"],
    "rgb-image": ["early-image"],
    "depth-lidar": ["early-lidar"],
}
_TRAINING_EPSILONS = EpsilonGrid([2], [0.3])
STUDY_DIRECTORY = "fusion-study"  # in configs/ and runs/; its plain models serve three experiments
_OBJECTIVES = ("box", "loss", "hide", "invent")  # the paper's first
_EVERY_OBJECTIVE = "steps=50:restarts=0"  # options of `worst`
_BUDGETS = {"paper": "image:2+lidar:0.3", "fourfold": "image:8+lidar:1.2"}


def list_attacks(model_name: str, epsilons: EpsilonGrid) -> list[str]:
    """Return the attacks on each sensor that the model reads, everywhere and on cars only."""
    model_type = model_name.partition("-")[0]
    sensors = {"rgb": ["image"], "depth": ["lidar"]}.get(model_type, ["image", "lidar"])
    return [
        f"{sensor}{region}:{epsilon}"
        for sensor in sensors
        for epsilon in getattr(epsilons, sensor)
        for region in ("", "_car")
    ]


@dataclass
class ModelGroup:
    """Models that share their data. Its methods add commands to `plan`.

    Attributes:
        prefix: Of its output directories: "", or a directory with a trailing slash.
        training_flags: Of every `train`, besides the experiment's shared cache.
        evaluation_flags: Of every `evaluate`.
        config_directory: In configs/, if not the experiment's name.
        models: The training command of each model, by name.
        evaluations: In the order in which they were added.
    """

    plan: ExperimentPlan
    prefix: str = ""
    training_flags: Flags = field(default_factory=dict)
    evaluation_flags: Flags = field(default_factory=lambda: {"seed": 0})
    config_directory: str | None = None
    models: dict[str, ExperimentCommand] = field(default_factory=dict)
    evaluations: list[ExperimentCommand] = field(default_factory=list)

    def add_standard_training(self, model_type: str, flags: Flags | None = None) -> None:
        self._add_training(model_type, "plain", {"model": model_type, **(flags or {})})

    def add_adversarial_training(self, name: str, flags: Flags | None = None) -> None:
        """Train TYPE-VARIANT from the model TYPE."""
        model_type, _, variant = name.partition("-")
        adversary: Flags = {"adversary": variant}
        sources = []
        if variant == "control":  # the same updates with no perturbation
            adversary = {"adversary": "image", "epsilon": 0}
        elif variant == "blackbox":
            sources = [self.models["rgb"]]
            adversary = {"adversary": f"image@{sources[0]}"}
        flags = {"init": self.models[model_type], **adversary, **(flags or {})}
        self._add_training(name, "adversarial", flags, sources)

    def _add_training(
        self, name: str, config: str, flags: Flags, sources: Sequence[ExperimentCommand] = ()
    ) -> None:
        self.models[name] = self.plan.add_command(
            "train",
            f"{self.prefix}{name}",
            [f"{self.config_directory or self.plan.name}/{config}"],
            {"cache": self.plan.get_path("cache"), **self.training_flags, **flags},
            dependencies=sources,
        )

    def add_evaluation(
        self,
        name: str,
        attacks: Sequence[str],
        flags: Flags | None = None,
        *,
        model_names: Sequence[str] = (),
        sources: Sequence[ExperimentCommand] = (),
    ) -> None:
        """Score `model_names`, by default `name`. `attacks` may be optimized against `sources`."""
        models = [self.models[model_name] for model_name in model_names or [name]]
        command = self.plan.add_command(
            "evaluate",
            f"{self.prefix}scores/{name}",
            [f"{self.config_directory or self.plan.name}/test"],
            {**self.evaluation_flags, "models": models, "attacks": attacks, **(flags or {})},
            dependencies=sources,
        )
        self.evaluations.append(command)

    def add_study(
        self,
        initial_flags: Mapping[str, Flags],
        *,
        standard_epsilons: EpsilonGrid,
        variant_epsilons: EpsilonGrid,
        transfer_epsilons: EpsilonGrid = _TRAINING_EPSILONS,
        variants: Sequence[str] = _ALL_VARIANTS,
        transfers: Mapping[str, Sequence[str]] = _ALL_TRANSFERS,
    ) -> None:
        """Add the fusion paper's grid and its report.

        Args:
            initial_flags: Each model type's network size or initial weights.
            standard_epsilons: Of the attacks on models without adversarial training.
            variant_epsilons: Of the attacks on `variants`.
            transfer_epsilons: Of the attacks in `transfers`.
            variants: The adversarially trained models.
            transfers: The models on which each model's attacks are scored.
        """
        for model_type, flags in initial_flags.items():
            self.add_standard_training(model_type, flags)
        for name in variants:
            self.add_adversarial_training(name)
        for name in self.models:
            epsilons = variant_epsilons if name in variants else standard_epsilons
            self.add_evaluation(name, ["clean", *list_attacks(name, epsilons)])
        for name, targets in transfers.items():
            source = self.models[name]
            attacks = [f"{attack}@{source}" for attack in list_attacks(name, transfer_epsilons)]
            self.add_evaluation(
                f"from-{name}", attacks, {"noise": False}, model_names=targets, sources=[source]
            )
        self.plan.add_report(f"{self.prefix}report", self.evaluations)


def plan_small_study(plan: ExperimentPlan) -> None:
    ModelGroup(plan).add_study(
        {name: {} for name in _YOLO_TYPES},
        standard_epsilons=_TRAINING_EPSILONS,
        variant_epsilons=_TRAINING_EPSILONS,
        variants=["early-joint_car"],
        transfers={"rgb": ["early"]},
    )


def plan_simulated_study(plan: ExperimentPlan) -> None:
    ModelGroup(plan).add_study(
        {name: {} for name in _YOLO_TYPES},
        standard_epsilons=EpsilonGrid([1, 2, 4, 8], [0.05, 0.15, 0.3, 0.5]),
        variant_epsilons=EpsilonGrid([1, 2], [0.15, 0.3]),
    )


def plan_paper_study(plan: ExperimentPlan) -> None:
    """Train on Waymo, and then from those weights on KITTI."""
    epsilons = EpsilonGrid([1, 2, 4, 8], [0.05, 0.1, 0.15, 0.3, 0.5])

    def add_dataset(
        name: str, training_flags: Flags, evaluation_flags: Flags, initial_flags: dict[str, Flags]
    ) -> ModelGroup:
        shared_flags: Flags = {
            "data": f"{name}:{plan.get_data_directory() / name}",
            "cache": plan.get_path("cache"),  # so that each frame is decoded once
        }
        group = ModelGroup(
            plan,
            f"{name}/",
            {**shared_flags, **training_flags},
            {**shared_flags, **evaluation_flags},
        )
        group.add_study(
            initial_flags,
            standard_epsilons=epsilons,
            variant_epsilons=epsilons,
            transfer_epsilons=epsilons,
        )
        return group

    waymo = add_dataset(
        "waymo",
        {"split": "train:10", "image_size": 640},
        {"split": "val:1000"},
        {name: {"width": 1, "depth": 1} for name in _YOLO_TYPES},
    )
    add_dataset(
        "kitti",
        {"split": "train"},
        {"split": "val", "sample": 118},
        {name: {"init": waymo.models[name]} for name in _YOLO_TYPES},
    )


def plan_kitti_check(plan: ExperimentPlan) -> None:
    data = _get_kitti_source(plan)
    models = [
        plan.add_command(
            "train", name, [f"{plan.name}/plain"], {"data": data, "val_data": data, "model": name}
        )
        for name in ("rgb", "early", "redundant")
    ]
    flags: Flags = {"data": data, "models": models}
    plan.add_command("evaluate", "evaluation", [f"{plan.name}/test"], flags)


def plan_redundant(plan: ExperimentPlan) -> None:
    """Measure how much each model uses its camera, and attack one sensor of `redundant`."""
    group = ModelGroup(plan, config_directory=STUDY_DIRECTORY)
    second_seed = ModelGroup(plan, "seed1/", {"seed": 1}, config_directory=STUDY_DIRECTORY)
    for model_type in "redundant", *_YOLO_TYPES:
        group.add_standard_training(model_type)
    second_seed.add_standard_training("redundant")
    for seed_group in group, second_seed:
        for budget in _BUDGETS:
            _add_one_sensor_attack(seed_group, "redundant", budget)
        seed_group.add_evaluation("redundant", ["certify", "faults"])
    group.add_evaluation("faults", ["faults"], model_names=_YOLO_TYPES)
    group.add_evaluation(
        "camera", [f"worst:image:8:{_EVERY_OBJECTIVE}"], model_names=["late", "early"]
    )
    dense_flags: Flags = {"data": "simulated"}
    dense = ModelGroup(plan, "dense/", dense_flags, dense_flags, STUDY_DIRECTORY)
    dense.add_standard_training("early")
    dense.add_evaluation("early", ["no_camera"])
    plan.add_report("redundant-report", plan.list_evaluations())


def _add_one_sensor_attack(
    group: ModelGroup, model_name: str, budget: str, other_attacks: Sequence[str] = ()
) -> None:
    bounds = _BUDGETS[budget]
    attacks = [*other_attacks, f"worst:{bounds}:sensors=1:{_EVERY_OBJECTIVE}"]
    attacks += [f"{bound}:noise" for bound in bounds.split("+")]
    group.add_evaluation(
        f"{model_name}-{budget}", attacks, {"noise": False}, model_names=[model_name]
    )


def plan_findings(plan: ExperimentPlan) -> None:
    """Score the models of the paper's six findings under its four attacks."""
    group = ModelGroup(plan, config_directory=STUDY_DIRECTORY)
    _add_paper_variants(group, _YOLO_TYPES)
    for name in group.models:
        attacks = [
            f"{attack}:steps=50:objective={objective}"
            for objective, attack in product(_OBJECTIVES, list_attacks(name, _TRAINING_EPSILONS))
        ]
        group.add_evaluation(f"findings-{name}", ["clean", *attacks], model_names=[name])
    plan.add_report("findings-report", group.evaluations)


def _add_paper_variants(group: ModelGroup, plain_types: Sequence[str]) -> None:
    """Train `plain_types`, and then `late` and `early` against each of the paper's adversaries."""
    for model_type in plain_types:
        group.add_standard_training(model_type)
    for model_type, adversary in product(("late", "early"), _PAPER_ADVERSARIES):
        group.add_adversarial_training(f"{model_type}-{adversary}")


def plan_small_avod(plan: ExperimentPlan) -> None:
    _add_avod_study(ModelGroup(plan), EpsilonGrid([2, 8], [0.05, 0.15]))


def plan_paper_avod(plan: ExperimentPlan) -> None:
    flags = {"data": _get_kitti_source(plan)}
    group = ModelGroup(plan, training_flags=flags, evaluation_flags=flags)
    _add_avod_study(group, EpsilonGrid([1, 2, 4, 8], [0.05, 0.1, 0.15, 0.3]))


def _add_avod_study(group: ModelGroup, epsilons: EpsilonGrid) -> None:
    variants = [f"avod-{adversary}" for adversary in _PAPER_ADVERSARIES]
    attacks = ["clean", *list_attacks("avod", epsilons)]
    group.add_standard_training("avod")
    for name in variants:
        group.add_adversarial_training(name)
    exact_gradient_attacks = ["lidar:0.05:edges=0", "lidar:0.15:edges=0"]
    group.add_evaluation("avod", [*attacks, *exact_gradient_attacks, "faults"])
    camera_attacks = ["no_camera", "image:8:steps=50:objective=loss"]
    group.add_evaluation("camera", camera_attacks, model_names=["avod"])
    for name in variants:
        group.add_evaluation(name, attacks, {"noise": False})
    group.plan.add_report("report", group.evaluations)


def plan_balanced(plan: ExperimentPlan) -> None:
    """Compare our recipe with each of the paper's variants, under attacks on both sensors."""
    group = ModelGroup(plan, config_directory=STUDY_DIRECTORY)
    _add_paper_variants(group, ["redundant", "late", "early"])
    for model_type in "redundant", "late":
        group.add_adversarial_training(f"{model_type}-balanced", {"steps": 250})
    attacks = ["clean", f"worst:sensors=2:{_EVERY_OBJECTIVE}"]
    for name in filter(lambda name: "-" in name, group.models):
        group.add_evaluation(f"worst-{name}", attacks, model_names=[name])
    _add_one_sensor_attack(group, "redundant-balanced", "paper", ["clean"])
    plan.add_report("balanced-report", group.evaluations)


def _get_kitti_source(plan: ExperimentPlan) -> str:
    return f"kitti:{plan.get_data_directory() / 'kitti'}"
