"""The settings of each `apm-tf` command. This module imports neither TensorFlow nor absl."""

from dataclasses import dataclass
from typing import Any, ClassVar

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
    define_source,
    define_text,
    define_threshold,
)
from advdet.errors import UserError

METHOD_DEFAULTS: dict[str, dict[str, float]] = {
    "hardened": {"steps": 8000, "attack_steps": 2, "learning_rate": 1e-3},
    "certified": {"steps": 2000, "attack_steps": 0, "learning_rate": 3e-3},
    "paper": {"steps": 500, "attack_steps": 10, "learning_rate": 1e-3},
    "sac": {"steps": 4000, "attack_steps": 2, "learning_rate": 1e-3},
    "adv": {"steps": 500, "attack_steps": 10, "learning_rate": 1e-4},
    "roc": {"steps": 500, "attack_steps": 0, "learning_rate": 1e-5},
}
DEFAULT_VIEW_COUNT = 22
DEFAULT_ATTACKS = ("clean", "noise", "oracle", "pgd:30", "worst")
ANALYSES = ("features", "times")
GOALS = ("hide", "invent", "both", "relabel")
OPTIMIZER_NAMES = ("adamw", "muon", "sgd")
MAX_LOSS_WEIGHT = 1_000_000

_DETECTOR_HELP = (
    "demo, yolo-fastest-xl, yolo-fastest, mobilenet-yolov3, yolov3, yolov3-tiny, yolov3-spp, "
    "yolov4, yolov4-tiny, detr, retinanet, yolov3-small and retinanet-small (no weights), a "
    "Darknet .cfg, an .onnx file, a RetinaNet's .keras file or preset directory, a run directory, "
    "or an adapter as module:NAME or FILE.py:NAME"
)
_DEFENSE_HELP = (
    "none, certified, pretrained, lgs, objectseeker, a training run's directory, or an adapter as "
    "FILE.py:NAME"
)
_ATTACK_HELP = (
    "clean, noise, oracle (the patch area set to black), pgd:STEPS, search:STEPS (no gradients), "
    "universal, patch:FILE, print:FILE (with random rotation, scale, lighting and noise), "
    "worst:STEPS (each image's worst of many attacks), certify (the recall that no attack can "
    "lower), or a custom attack as FILE.py:NAME. pgd "
    "takes options (pgd:30:tv=0.01, pgd:30:goal=relabel:classes=person:to=dog), and @SOURCE "
    "optimizes it against another defense or detector (pgd:30@none, pgd:30@yolov3)"
)
_STEPS_HELP = "The number of weight updates."
_LEARNING_RATE_HELP = "The peak of the cosine learning rate schedule."
_OPTIMIZER_HELP = "The first phase's optimizer. By default muon for --method=hardened, else adamw."


@dataclass(frozen=True, kw_only=True)
class DetectorConfig(Config):
    command: ClassVar[str] = "apm_tf.load_detector"

    detector: Source[Any] | None = define_source(
        None, f"{_DETECTOR_HELP}. Required, unless the data is simulated: then demo by default."
    )
    weights: str | None = define_text(
        None, "A Darknet .weights file, DETR's .safetensors file, or random."
    )
    class_names: str | None = define_text(
        None, "A file with the detector's class names, one per line."
    )
    image_size: int | None = define_integer(
        None, "The side of the network input in pixels. By default the detector's.", 1
    )
    resize: str | None = define_choice(
        None,
        "How images are fitted to the input. By default as the detector was trained.",
        ("stretch", "letterbox"),
    )
    onnx_head: str | None = define_choice(
        None,
        "An ONNX file's input and output convention. By default read from Ultralytics' metadata.",
        ("ultralytics", "yolox"),
    )


@dataclass(frozen=True, kw_only=True)
class ThreatConfig(Config):
    command: ClassVar[str] = "apm_tf.PatchGenerator"

    threat: str = define_choice(
        "per_object", "A patch on each object, or one in each image.", ("per_object", "per_image")
    )
    patch_size: str | None = define_text(
        None,
        "The patch's side: input pixels (80px), or a fraction of the shorter side of the object "
        "(0.8 by default) or of the input (0.192).",
    )
    patch_place: str | None = define_choice(
        None,
        "By default centre for one patch on an object, else random.",
        ("centre", "random", "bottom"),
    )
    patch_aspect: float = define_float(1, "Height over width, at equal area.", 0.05, 20)
    patch_count: int = define_integer(1, "Patches on each object, or in each image.", 1, 64)
    patch_local: bool = define_boolean(True, "Recompute only the features that patches affect.")


@dataclass(frozen=True, kw_only=True)
class DetectorRunConfig(RunConfig, SelectionConfig, DetectorConfig):
    """A command that runs a detector on data."""

    data: Source[Any] = define_source(
        "simulated",
        "simulated, pennfudan, coco, inria, or FORMAT:PATH with the format coco (the JSON file), "
        "inria, pennfudan, voc, yolo, images (unlabeled), video, kitti, waymo or tfds.",
    )
    images: str | None = define_text(
        None, "The directory of a COCO file's images, if it is not next to the file."
    )

    def __post_init__(self) -> None:
        if self.detector is None and not self._list_real_sources():
            object.__setattr__(self, "detector", "demo")
        super().__post_init__()

    def _list_real_sources(self) -> list[str]:
        """Return the sources to score on that are not simulated."""
        sources = [str(source) for source in self._list_scored_sources() if source is not None]
        return [text for text in sources if text.lower().partition(":")[0] != "simulated"]

    def _list_scored_sources(self) -> list[Any]:
        return [self.data]

    def check_combinations(self) -> None:
        super().check_combinations()
        if not self.detector:
            source = (*self._list_real_sources(), self.data)[0]
            raise UserError(
                f"--detector is required for {source}. For photographs, try "
                "--detector=yolo-fastest-xl; demo was trained on simulated scenes only."
            )


@dataclass(frozen=True, kw_only=True)
class DetectConfig(DetectorRunConfig):
    """Detect objects in images or a video, with or without a defense."""

    command: ClassVar[str] = "apm-tf detect"

    defense: Source[Any] = define_source("none", f"{_DEFENSE_HELP}.")


@dataclass(frozen=True, kw_only=True)
class AttackConfig(ThreatConfig, DetectorRunConfig):
    """Attack a detector with patches, and save the images."""

    command: ClassVar[str] = "apm-tf attack"

    defense: Source[Any] = define_source("none", f"{_DEFENSE_HELP}.")
    attack: Source[Any] = define_source("pgd:30", f"{_ATTACK_HELP}.")


@dataclass(frozen=True, kw_only=True)
class EvaluateConfig(GateConfig, ThreatConfig, DetectorRunConfig):
    """Score defenses against attacks."""

    command: ClassVar[str] = "apm-tf evaluate"

    defenses: tuple[Source[Any], ...] = define_list(
        ["none"], f"Each is {_DEFENSE_HELP}.", accepts_objects=True
    )
    attacks: tuple[Source[Any], ...] = define_list(
        DEFAULT_ATTACKS,
        f"Each is {_ATTACK_HELP}. The default also has certify, if a defense has a certificate.",
        accepts_objects=True,
    )
    analyses: tuple[str, ...] = define_list(
        (), "features (how far each attack moves the backbone's last map), times (of inference)."
    )
    min_certified_recall: float | None = define_threshold(
        "Exit with status 3 if any defense's certified recall is lower: 0.8 or 80%."
    )

    @property
    def has_gate(self) -> bool:
        return super().has_gate or self.min_certified_recall is not None

    def check_combinations(self) -> None:
        super().check_combinations()
        if not self.defenses or not self.attacks:
            raise UserError("--defenses and --attacks must each name one or more.")
        _check_items("analyses", self.analyses, ANALYSES)


@dataclass(frozen=True, kw_only=True)
class DetectorTrainingConfig(TrainingConfig, DetectorRunConfig):
    """A command that trains with a detector."""


@dataclass(frozen=True, kw_only=True)
class TrainConfig(ThreatConfig, DetectorTrainingConfig):
    """Train a MaskNet, or a baseline, against patches."""

    command: ClassVar[str] = "apm-tf train"

    method: str = define_choice(
        "hardened",
        "certified distills the detector for a defense with a provable recall. hardened learns a "
        "binary mask and an inpainter. paper is APM's Algorithm 1. sac is our "
        "reimplementation of Segment and Complete. The baselines adv and roc tune the detector "
        "alone: on patches, and against its use of context. Each has its own defaults: "
        + "; ".join(
            f"{method} {' '.join(f'--{name}={value}' for name, value in defaults.items())}"
            for method, defaults in METHOD_DEFAULTS.items()
        )
        + ".",
        list(METHOD_DEFAULTS),
    )
    # Construction replaces the `None` of these three by the method's default.
    steps: int = define_integer(None, _STEPS_HELP, 1)
    learning_rate: float = define_float(None, _LEARNING_RATE_HELP, 0)
    attack_steps: int = define_integer(
        None, "PGD steps for each training image at each update: the paper's N.", 0
    )
    fill_steps: int | None = define_integer(
        None, "hardened: updates of the inpainter. By default half of --steps.", 0
    )
    optimizer: str | None = define_choice(None, _OPTIMIZER_HELP, OPTIMIZER_NAMES)
    more_data: tuple[str, ...] = define_list(
        (), "More sources to train on, in the syntax of --data. Small ones are repeated."
    )
    goals: tuple[str, ...] = define_list(
        (), "paper, adv: each patch draws one of these: hide (the default), invent, both, relabel."
    )
    tv_weights: tuple[str, ...] = define_list(
        (),
        "paper, adv: each patch draws one of these total variation weights. The paper has 0,0.01.",
    )
    bare_patches: bool = define_boolean(
        True, "paper: also train on patches that are optimized against the undefended detector."
    )
    views: int | None = define_integer(
        None,
        f"certified: the number of views, by default {DEFAULT_VIEW_COUNT}. Each costs one pass of "
        "the detector for every image. More views certify more objects.",
        1,
        256,
    )
    masknet_width: int = define_integer(8, "Scales the filter count of every layer.", 1, 128)
    tune_steps: int = define_integer(
        0, "paper: updates in a second phase, which also tunes the detector.", 0
    )
    tune_learning_rate: float = define_float(1e-4, "The second phase's peak learning rate.", 0)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, default in METHOD_DEFAULTS[self.method].items():
            if getattr(self, name) is None:
                object.__setattr__(self, name, default)
        if self.method == "hardened" and self.fill_steps is None:
            object.__setattr__(self, "fill_steps", self.steps // 2)
        if self.method == "certified" and self.views is None:
            object.__setattr__(self, "views", DEFAULT_VIEW_COUNT)

    def check_combinations(self) -> None:
        super().check_combinations()
        if self.method != "paper" and (self.tune_steps or not self.bare_patches):
            raise UserError("--tune_steps and --nobare_patches need --method=paper.")
        if self.method not in ("paper", "adv") and (self.goals or self.tv_weights):
            raise UserError("--goals and --tv_weights need --method=paper or --method=adv.")
        if self.method != "hardened" and self.fill_steps is not None:
            raise UserError("--fill_steps needs --method=hardened.")
        if self.method != "certified" and self.views is not None:
            raise UserError("--views needs --method=certified.")
        if self.method in ("roc", "certified") and self.attack_steps:
            raise UserError(f"--method={self.method} runs no attack, so --attack_steps must be 0.")
        _check_items("goals", self.goals, GOALS)
        for text in self.tv_weights:
            try:
                is_valid = 0 <= float(text) <= MAX_LOSS_WEIGHT
            except ValueError:
                is_valid = False
            if not is_valid:
                raise UserError(
                    f"--tv_weights has '{text}'; expected numbers in [0, {MAX_LOSS_WEIGHT:,}]."
                )

    @property
    def tunes_detector(self) -> bool:
        return self.tune_steps > 0 or self.method in ("adv", "roc")


@dataclass(frozen=True, kw_only=True)
class PatchConfig(ThreatConfig, DetectorTrainingConfig):
    """Train a printable patch that hides objects in any image."""

    command: ClassVar[str] = "apm-tf patch"

    steps: int = define_integer(600, _STEPS_HELP, 1)
    learning_rate: float = define_float(0.2, _LEARNING_RATE_HELP, 0)
    weight_decay: float = define_float(0, "The weight decay of the patch's logits.", 0)
    cells: int = define_integer(48, "The patch's resolution: colors along one side.", 2, 256)
    palette: str | None = define_text(None, "An image of the colors that your printer can make.")
    # These choose only what is done with the finished patch.
    centimetres: float = define_float(30, "The printed patch's width.", 1, 500, is_recorded=False)
    test_data: str | None = define_text(
        None, "The data to score on. By default --data.", is_recorded=False
    )
    test_split: str | None = define_text(
        None, "The split of --test_data. By default test or val.", is_recorded=False
    )
    defenses: tuple[str, ...] = define_list(
        ["none", "pretrained"], f"To score it on. Each is {_DEFENSE_HELP}.", is_recorded=False
    )

    def check_combinations(self) -> None:
        super().check_combinations()
        if not self.defenses:
            raise UserError("--defenses must name one or more.")

    def _list_scored_sources(self) -> list[Any]:
        return [self.data, self.test_data]


@dataclass(frozen=True, kw_only=True)
class FinetuneConfig(DetectorTrainingConfig):
    """Train a detector on labeled data, also with new classes."""

    command: ClassVar[str] = "apm-tf finetune"

    steps: int = define_integer(500, _STEPS_HELP, 1)
    learning_rate: float = define_float(2e-4, _LEARNING_RATE_HELP, 0)
    optimizer: str | None = define_choice(None, "By default adamw.", OPTIMIZER_NAMES)
    batch_norm: str = define_choice(
        "auto",
        "Whether batch norm's statistics change. auto trains them only from --weights=random.",
        ("auto", "train", "frozen"),
    )


@dataclass(frozen=True, kw_only=True)
class ExportConfig(DetectorConfig):
    """Write a defense, or a whole pipeline, as SavedModel, LiteRT and ONNX."""

    command: ClassVar[str] = "apm-tf export"

    detector: Source[Any] | None = define_source(
        None, f"Also write a pipeline with this detector: {_DETECTOR_HELP}."
    )
    image_size: int | None = define_integer(
        None, "The side of the network input. By default the detector's, or else the defense's.", 1
    )
    defense: Source[Any] = define_source(
        "pretrained",
        "pretrained, or a hardened or paper run's directory. With --detector also none, "
        "certified, or a certified run's directory.",
    )
    min_score: float = define_float(0.25, "The pipeline's score threshold.", 0.001, 1)
    static_shapes: bool | None = define_boolean(
        None, "Give pipeline.onnx the fixed shapes that OpenCV's dnn module needs."
    )


@dataclass(frozen=True, kw_only=True)
class DefenseReportConfig(ReportConfig):
    """Compare run directories in one report, and in CSV, Markdown and LaTeX tables."""

    command: ClassVar[str] = "apm-tf report"

    paper: bool | None = define_boolean(
        None, "Also write results.md: the APM paper's tables beside the measured ones."
    )


def _check_items(name: str, items: tuple[str, ...], choices: tuple[str, ...]) -> None:
    for item in items:
        if item.lower() not in choices:
            raise UserError(f"--{name} has '{item}'; expected any of {', '.join(choices)}.")


COMMAND_CONFIGS: dict[str, type[Config]] = {
    "detect": DetectConfig,
    "attack": AttackConfig,
    "train": TrainConfig,
    "evaluate": EvaluateConfig,
    "patch": PatchConfig,
    "finetune": FinetuneConfig,
    "export": ExportConfig,
    "report": DefenseReportConfig,
}
