"""The APM paper's tables.

Tables share runs. Each table adds every command that it needs, and equal commands run once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from advdet.config.flagfiles import BUNDLED_PREFIX, read_flagfile
from experiments.plan import ExperimentCommand, ExperimentPlan, Flags


@dataclass(frozen=True)
class TableScale:
    """What differs between the sizes of the tables, apart from their configs.

    Attributes:
        config_directory: In configs/.
        objects_lgs: The LGS defense of Table 1's setting.
        people_lgs: That of Table 2's.
        long_attack_steps: Table 6's values of N, the attack steps in training.
    """

    config_directory: str
    objects_lgs: str
    people_lgs: str
    long_attack_steps: tuple[int, ...]


PAPER_SCALE = TableScale("apm-paper", "lgs", "lgs", (80, 50))
SMALL_SCALE = TableScale("apm-small", "lgs:22", "lgs:18", (16, 10))  # the paper's 40 px in 416


@dataclass(frozen=True)
class TableSetting:
    """A detector, a dataset and a threat model. Its methods add commands to `plan`.

    Attributes:
        directory: Of its runs, in the experiment's output directory.
        base_configs: The first configs of every command.
        lgs: The LGS defense for its input size.
        training_flags: Of every `train`.
        evaluation_flags: Of every `evaluate`.
    """

    plan: ExperimentPlan
    scale: TableScale
    directory: str
    base_configs: Sequence[str]
    lgs: str
    training_flags: Flags
    evaluation_flags: Flags

    def add_training(
        self, name: str, configs: Sequence[str] = (), flags: Flags | None = None
    ) -> ExperimentCommand:
        """Train into `name`, by default with the config of that name."""
        return self.plan.add_command(
            "train",
            f"{self.directory}/{name}",
            _qualify_configs(self.scale, [*self.base_configs, *(configs or [name])]),
            {**self.training_flags, **(flags or {})},
        )

    def add_evaluation(
        self,
        name: str,
        defenses: Sequence[str | ExperimentCommand],
        configs: Sequence[str] = (),
        flags: Flags | None = None,
        *,
        is_timed: bool = False,
    ) -> None:
        self.plan.add_command(
            "evaluate",
            f"{self.directory}/scores/{name}",
            _qualify_configs(self.scale, [*self.base_configs, "test", *configs]),
            {**self.evaluation_flags, "defenses": defenses, **(flags or {})},
            is_exclusive=is_timed,
        )

    def add_apm(self) -> ExperimentCommand:
        """Train and evaluate APM, and return its training run."""
        masknet = self.add_training("apm")
        self.add_evaluation("apm", [masknet])
        return masknet

    def add_untrained_defenses(self) -> None:
        self.add_evaluation("untrained", ["none", self.lgs])
        flags = {"attacks": self.list_nonadaptive_attacks(self.base_configs[0])}
        self.add_evaluation("around", [self.lgs], flags=flags)

    def add_all_defenses(self) -> None:
        self.add_apm()
        adv, roc = self.add_training("adv"), self.add_training("roc")
        self.add_evaluation("baselines", [roc, adv])
        self.add_untrained_defenses()

    def add_low_frequency_patches(self, config: str) -> None:
        masknet = self.add_training("apm-tv", ["apm", config])
        self.add_evaluation("low", ["none", self.lgs, masknet], [config])
        self.add_evaluation("high", [masknet])
        flags = {"attacks": self.list_nonadaptive_attacks(config)}
        self.add_evaluation("low-around", [self.lgs], [config], flags)
        self.add_untrained_defenses()

    def list_nonadaptive_attacks(self, config: str) -> list[str]:
        """Return the PGD attacks of `config`, optimized against the undefended detector."""
        source = f"{BUNDLED_PREFIX}{self.scale.config_directory}/{config}"
        attacks = read_flagfile(source, ["attacks"])[-1].partition("=")[2].split(",")
        return [f"{a}@none" for a in attacks if a.startswith("pgd") and ":open=" not in a]


@dataclass(frozen=True)
class TablePlanner:
    """Adds the commands of each table to `plan`.

    Attributes:
        detector_configs: Replace YOLO by another detector.
    """

    plan: ExperimentPlan
    scale: TableScale
    detector_configs: Sequence[str] = ()

    def create_objects_setting(self) -> TableSetting:
        """Return Table 1's setting: one patch in each COCO image."""
        training_flags, evaluation_flags = {}, {}
        if self.scale is PAPER_SCALE and not self.detector_configs:  # the detector is YOLOv3
            directory = self.plan.get_path("darknet_split")
            training_flags["data"] = f"coco:{directory}/instances_train.json"
            evaluation_flags["data"] = f"coco:{directory}/instances_val.json"
            self.plan.data_writers = dict.fromkeys(
                [training_flags["data"], evaluation_flags["data"]],
                partial(_write_darknet_split, Path(directory).expanduser()),
            )
        configs, lgs = ["table1", *self.detector_configs], self.scale.objects_lgs
        return TableSetting(
            self.plan, self.scale, "objects", configs, lgs, training_flags, evaluation_flags
        )

    def create_people_setting(self) -> TableSetting:
        """Return Table 2's setting: a patch on each person, against a fine-tuned detector."""
        configs, lgs = ["table2", *self.detector_configs], self.scale.people_lgs
        detector = self.plan.add_command(
            "finetune", "people/finetuned", _qualify_configs(self.scale, [*configs, "finetune"])
        )
        flags = {"detector": detector}
        return TableSetting(self.plan, self.scale, "people", configs, lgs, flags, flags)

    def add_table1(self) -> None:
        self.create_objects_setting().add_all_defenses()

    def add_table2(self) -> None:
        self.create_people_setting().add_all_defenses()

    def add_table3(self) -> None:
        self.create_objects_setting().add_low_frequency_patches("table3")

    def add_table4(self) -> None:
        self.create_people_setting().add_low_frequency_patches("table4")

    def add_table5(self) -> None:
        for setting in self.create_objects_setting(), self.create_people_setting():
            masknet, adv, roc = map(setting.add_training, ["apm", "adv", "roc"])
            setting.add_evaluation(
                "times", ["none", roc, setting.lgs, adv, masknet], ["table5"], is_timed=True
            )

    def add_table6(self) -> None:
        people = self.create_people_setting()
        for steps in self.scale.long_attack_steps:
            masknet, adv = (
                people.add_training(f"{method}-n{steps}", [method], {"attack_steps": steps})
                for method in ("apm", "adv")
            )
            people.add_evaluation(f"n{steps}", [adv, masknet], ["table6"])

    def add_table7(self) -> None:
        objects, people = self.create_objects_setting(), self.create_people_setting()
        objects.add_apm()
        tunable = objects.add_training("apm-tunable", ["apm", "table7"])
        objects.add_evaluation("tunable", [tunable], ["table7"])
        people.add_apm()
        fixed = people.add_training("apm-fixed", ["apm"], {"tune_steps": 0})
        people.add_evaluation("fixed", [fixed], ["table7"])

    def add_table8(self) -> None:
        people = self.create_people_setting()
        masknet = people.add_apm()
        threat_models: dict[str, Flags] = {
            "bottom": {"patch_place": "bottom"},
            "smaller": {"patch_size": 0.4},
            "larger": {"patch_size": 0.9},
            "oblong": {"patch_aspect": 2},
        }
        for name, flags in threat_models.items():
            people.add_evaluation(name, [masknet], ["table8"], flags)

    def add_figure8(self) -> None:
        objects = self.create_objects_setting()
        objects.add_evaluation("features", ["none", objects.add_training("apm")], ["figure8"])

    def add_transfer(self) -> None:
        objects = self.create_objects_setting()
        objects.add_evaluation("transfer", ["none", objects.add_training("apm")], ["transfer"])


type TableFn = Callable[[TablePlanner], None]

TABLES: dict[str, TableFn] = {
    "table1": TablePlanner.add_table1,
    "table2": TablePlanner.add_table2,
    "table3": TablePlanner.add_table3,
    "table4": TablePlanner.add_table4,
    "table5": TablePlanner.add_table5,
    "table6": TablePlanner.add_table6,
    "table7": TablePlanner.add_table7,
    "table8": TablePlanner.add_table8,
    "figure8": TablePlanner.add_figure8,
}


def plan_tables(tables: Sequence[TableFn], scale: TableScale, plan: ExperimentPlan) -> None:
    """Add `tables`, and a report that compares them with the paper's."""
    for add_table in tables:
        add_table(TablePlanner(plan, scale))
    plan.add_report(plan.name, plan.list_evaluations(), {"paper": True})


def plan_retinanet_table(add_table: TableFn, plan: ExperimentPlan) -> None:
    add_table(TablePlanner(plan, PAPER_SCALE, ["retinanet"]))
    plan.add_report(plan.name, plan.list_evaluations())


def plan_retinanet_transfer(plan: ExperimentPlan) -> None:
    TablePlanner(plan, PAPER_SCALE).add_transfer()
    plan.add_report(plan.name, plan.list_evaluations())


def _qualify_configs(scale: TableScale, names: Sequence[str]) -> list[str]:
    return [f"{scale.config_directory}/{name}" for name in names]


def _write_darknet_split(output_directory: Path) -> None:
    from experiments.darknet_split import write_darknet_split  # imports third-party libraries

    write_darknet_split(output_directory)
