"""The settings of each `fusion-tf` command. This module imports neither TensorFlow nor absl."""

import re
from dataclasses import dataclass
from typing import ClassVar

from advdet.config.base import (
    Config,
    GateConfig,
    ReportConfig,
    RunConfig,
    SelectionConfig,
    TrainingConfig,
)
from advdet.config.options import (
    Source,
    define_boolean,
    define_choice,
    define_float,
    define_integer,
    define_list,
    define_text,
)
from advdet.errors import UserError
from fusion_tf.model_types import MODEL_TYPES, OBJECTIVES, PAPER_EPSILONS

MAX_EPSILONS = {"image": 255, "lidar": 10}  # 8-bit levels and meters
# Each variant of adversarial training: its sensors, and whether it stays inside cars' boxes.
ADVERSARIES = {
    "image": (("image",), False),
    "car": (("image",), True),
    "lidar": (("lidar",), False),
    "lidar_car": (("lidar",), True),
    "joint": (("image", "lidar"), False),
    "joint_car": (("image", "lidar"), True),
}
CERTIFY = "certify"  # an attack's name
BALANCED = "balanced"  # our own variant, on whichever sensors the model has
# Each sensor fault's default and maximum amount: beams out of 64, or degrees.
FAULTS = {"no_camera": None, "no_lidar": None, "beams": (16, 64), "miscalibrated": (1, 45)}

DEFAULT_STEPS, DEFAULT_ADVERSARIAL_STEPS = 2000, 500
LEARNING_RATES = {"muon": 2e-3, "adamw": 2e-3, "sgd": 1e-2}  # from random weights
TUNING_RATE_FRACTION = 0.1  # of those, with --init
BALANCED_RATE_FRACTION = 0.5
BALANCED_INIT_FRACTION = 0.5
YOLO_SCALE = {"width": 0.125, "depth": 0.33}
YOLO_SCALES = {"yolov4": YOLO_SCALE, "compact": {"width": 1.0}}  # by --network
AVOD_SCALE = {"width": 0.25, "area": "80x70", "cell": 0.25}

_MODEL_HELP = "a training run's directory"
_SCORED_MODEL_HELP = f"{_MODEL_HELP}, or an adapter as FILE.py:NAME, which runs that file"
_ATTACK_HELP = (
    "clean, or image, image_car, lidar or lidar_car with :EPSILON in 8-bit levels or meters. + "
    "joins two. Options follow (image:2:steps=50:objective=hide, lidar:0.3:noise), and @MODEL "
    "optimizes it against another model. worst, or worst:ATTACK, is each frame's worst of many. "
    "certify gives the recall of a redundant model that no change to one sensor can remove. "
    f"The sensor faults are {', '.join(FAULTS)}"
)
_CACHE_HELP = "Keep the resized frames in this directory, for other runs too."


def resolve_data_source(data: str) -> str:
    """Here `simulated` means the scenes that have LiDAR."""
    return "simulated:driving" if data.lower() == "simulated" else data


@dataclass(frozen=True, kw_only=True)
class FrameDataConfig(SelectionConfig):
    data: str = define_text(
        "simulated",
        "simulated, simulated:calibrated (with a LiDAR as sparse as KITTI's), kitti:DIR or "
        "waymo:DIR. An rgb model also reads tfds:kitti, coco:FILE, yolo:DIR and images:DIR.",
    )


@dataclass(frozen=True, kw_only=True)
class RenderConfig(FrameDataConfig):
    """Turn LiDAR points into dense depth and distance maps."""

    command: ClassVar[str] = "fusion-tf render"


@dataclass(frozen=True, kw_only=True)
class FusionRunConfig(RunConfig, FrameDataConfig):
    """A command that runs a model on frames."""

    image_size: str | None = define_text(
        None,
        "The network input, as a square's side or WIDTHxHEIGHT. By default the model's or, for a "
        "new model, the images' shape at up to 640 px.",
    )
    sample: int | None = define_integer(None, "Use N frames, drawn with --seed.", 1)
    cache: str | None = define_text(None, _CACHE_HELP, is_recorded=False)

    def check_combinations(self) -> None:
        super().check_combinations()
        self.parse_image_size()

    def parse_image_size(self) -> tuple[int, int] | None:
        """Return the height and width of `image_size`."""
        if self.image_size is None:
            return None
        if not (match := re.fullmatch(r"(\d{1,6})(?:[x*](\d{1,6}))?", self.image_size.lower())):
            raise UserError(f"--image_size={self.image_size} must be a side, or such as 640x192.")
        return int(match[2] or match[1]), int(match[1])


@dataclass(frozen=True, kw_only=True)
class SingleModelConfig(FusionRunConfig):
    model: str = define_text(None, f"The model: {_SCORED_MODEL_HELP}.")

    def check_combinations(self) -> None:
        super().check_combinations()
        if not self.model:
            raise UserError("--model is required: the directory of a `fusion-tf train`.")


@dataclass(frozen=True, kw_only=True)
class FusionDetectConfig(SingleModelConfig):
    """Detect objects."""

    command: ClassVar[str] = "fusion-tf detect"


@dataclass(frozen=True, kw_only=True)
class FusionAttackConfig(SingleModelConfig):
    """Attack a model's sensors, and save the images and points."""

    command: ClassVar[str] = "fusion-tf attack"

    attack: str = define_text("image:2+lidar:0.3", f"{_ATTACK_HELP}.")


@dataclass(frozen=True, kw_only=True)
class FusionEvaluateConfig(GateConfig, FusionRunConfig):
    """Score models against attacks."""

    command: ClassVar[str] = "fusion-tf evaluate"

    models: tuple[Source[object], ...] = define_list(
        (), f"Each is {_SCORED_MODEL_HELP}.", accepts_objects=True
    )
    attacks: tuple[str, ...] = define_list(
        ["clean", "image:2", "image_car:2", "lidar:0.3", "lidar_car:0.3"],
        f"Each is {_ATTACK_HELP}; `faults` is all four.",
    )
    noise: bool = define_boolean(True, "Also score random noise at each attack's epsilon.")

    def check_combinations(self) -> None:
        super().check_combinations()
        if not self.models or not self.attacks:
            raise UserError(
                "--models=DIR,DIR and --attacks must each name one or more. A model is the "
                "directory of a `fusion-tf train`."
            )


@dataclass(frozen=True, kw_only=True)
class FusionTrainConfig(TrainingConfig, FusionRunConfig):
    """Train a model, with or without an adversary."""

    command: ClassVar[str] = "fusion-tf train"

    model: str | None = define_choice(
        None, "Camera, LiDAR, or both. By default that of --init, or early.", list(MODEL_TYPES)
    )
    init: str | None = define_text(
        None,
        f"Start from {_MODEL_HELP}, or from a Darknet detector's name or .cfg (see apm-tf "
        "--detector).",
    )
    weights: str | None = define_text(None, "The .weights file of a Darknet --init.")
    network: str | None = define_choice(
        None,
        "Without --init: the YOLO to build. By default yolov4, the paper's. compact is for CPUs.",
        list(YOLO_SCALES),
    )
    width: float | None = define_float(
        None,
        f"Without --init: scales the filter counts. By default {YOLO_SCALE['width']}, 1 for "
        f"compact, or {AVOD_SCALE['width']} for avod; the paper's is 1.",
        1 / 32,
        2,
    )
    depth: float | None = define_float(
        None,
        f"Without --init: scales YOLOv4's residual units. By default {YOLO_SCALE['depth']}; the "
        "paper's is 1.",
        1 / 32,
        2,
    )
    area: str | None = define_text(
        None,
        "The extent of avod's bird's-eye view, in meters sideways and forward. By default "
        f"{AVOD_SCALE['area']}, the paper's.",
    )
    cell: float | None = define_float(
        None,
        f"The side of its cells, in meters. By default {AVOD_SCALE['cell']}; the paper's is 0.1.",
        0.02,
        2,
    )
    steps: int | None = define_integer(
        None,
        f"The number of weight updates. By default {DEFAULT_STEPS}, or {DEFAULT_ADVERSARIAL_STEPS} "
        "with --adversary.",
        1,
    )
    epochs: int | None = define_integer(None, "Passes over the data, in place of --steps.", 1)
    learning_rate: float | None = define_float(
        None,
        "The peak learning rate. By default "
        + ", ".join(f"{rate} for {name}" for name, rate in LEARNING_RATES.items())
        + f"; with --init a tenth of that or, for {BALANCED}, half.",
        0,
    )
    optimizer: str = define_choice("muon", "The paper's is sgd.", list(LEARNING_RATES))
    final_rate_share: float = define_float(
        0.02, "The final learning rate of standard training, as a fraction of the peak.", 0, 1
    )
    batch_norm: str = define_choice(
        "auto",
        "Whether batch norm's statistics change. auto freezes a camera --init's in rgb and early.",
        ("auto", "train", "frozen"),
    )
    val_split: str | None = define_text(
        None, "The split of --val_data. By default val, or else train."
    )
    adversary: str | None = define_text(
        None,
        f"Fast adversarial training against {', '.join(ADVERSARIES)}; or our own, {BALANCED}. "
        "With @MODEL, the attack is optimized against that model.",
    )
    init_share: float | None = define_float(
        None,
        "The fraction of --init's weights in the final ones: more keeps clean AP, and less gains "
        f"robustness. By default {BALANCED_INIT_FRACTION} for {BALANCED} from a run, else 0.",
        0,
        1,
    )
    epsilon: int = define_integer(
        int(PAPER_EPSILONS["image"]),
        "The adversary's L-infinity bound on the image, in 8-bit levels.",
        0,
        MAX_EPSILONS["image"],
    )
    gamma: float | None = define_float(
        None,
        f"Its bound on the points, in meters. By default {PAPER_EPSILONS['lidar']} or, for avod, "
        f"{MODEL_TYPES['avod'].epsilons['lidar']}.",
        0,
        MAX_EPSILONS["lidar"],
    )
    objective: str | None = define_choice(
        None, f"What it attacks. By default box or, for {BALANCED}, loss.", OBJECTIVES
    )

    def check_combinations(self) -> None:
        super().check_combinations()
        if self.steps and self.epochs:
            raise UserError("Give --steps or --epochs, not both.")
        if self.val_split and not self.val_data:
            raise UserError("--val_split needs --val_data.")
        if self.area:
            self.parse_area()

    def parse_area(self) -> tuple[float, float]:
        if not (
            match := re.fullmatch(r"(\d+(?:\.\d+)?)[x*](\d+(?:\.\d+)?)", str(self.area).lower())
        ):
            raise UserError(
                f"--area={self.area} must be meters sideways and forward, such as 80x70."
            )
        return float(match[1]), float(match[2])


@dataclass(frozen=True, kw_only=True)
class FusionReportConfig(ReportConfig):
    """Merge run directories into the paper's tables and plots."""

    command: ClassVar[str] = "fusion-tf report"


COMMAND_CONFIGS: dict[str, type[Config]] = {
    "render": RenderConfig,
    "train": FusionTrainConfig,
    "detect": FusionDetectConfig,
    "attack": FusionAttackConfig,
    "evaluate": FusionEvaluateConfig,
    "report": FusionReportConfig,
}
