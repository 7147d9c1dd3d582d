"""The base of every command's config, and the option groups that both programs share."""

import csv
import io
from collections.abc import Mapping
from dataclasses import dataclass, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any, ClassVar, Self

from advdet.config.flagfiles import read_flagfile_options
from advdet.config.options import (
    OPTION_KEY,
    NamedObject,
    Option,
    define_choice,
    define_float,
    define_integer,
    define_list,
    define_text,
    define_threshold,
)
from advdet.errors import UserError

PRECISIONS = ("float32", "mixed", "auto")
PRECISION_HELP = "mixed computes in bfloat16, and auto does so on GPUs that support it."
BATCH_SIZE_HELP = "Images per batch, over all devices."
IN_MEMORY_DATA_LABEL = "<arrays>"


@dataclass(frozen=True, kw_only=True)
class Config:
    """A command's settings. Construction converts and validates every field.

    Raises:
        UserError: A value has the wrong type or range, or two values conflict.
    """

    command: ClassVar[str]  # as in `run.flags`, such as "apm-tf train"

    out: str | None = define_text(
        None,
        "The run directory. The same settings resume it; other settings are refused.",
        is_recorded=False,
    )

    def __post_init__(self) -> None:
        options = self.get_options()
        for name, option in options.items():
            object.__setattr__(self, name, option.validate(name, getattr(self, name)))
        self._label_objects([name for name, option in options.items() if option.accepts_objects])
        self.check_combinations()

    def check_combinations(self) -> None:
        """Raise `UserError` if fields conflict. An override must call this method too."""

    def _label_objects(self, names: list[str]) -> None:
        """Wrap each object in a `NamedObject` whose label no file or module can have."""
        labels: list[str] = []

        def wrap_object(name: str, value: Any) -> Any:
            if value is None or isinstance(value, str | NamedObject):
                return value
            label = getattr(value, "name", None)
            if name == "data":
                label = IN_MEMORY_DATA_LABEL
            elif not isinstance(label, str):
                function = getattr(value, "function", value)
                title = getattr(function, "__name__", type(function).__name__).strip("<>")
                label = f"<{title} {len(labels)}>" if f"<{title}>" in labels else f"<{title}>"
            labels.append(label)
            return NamedObject(label, value)

        # Labels are stored in run.flags, so this order must not change.
        for name in sorted(names, key=lambda name: (name != "data", name != "detector")):
            value = getattr(self, name)
            if self.get_options()[name].syntax == "list":
                object.__setattr__(self, name, tuple(wrap_object(name, item) for item in value))
            else:
                object.__setattr__(self, name, wrap_object(name, value))

    @classmethod
    def get_options(cls) -> dict[str, Option]:
        return {field.name: field.metadata[OPTION_KEY] for field in fields(cls)}

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """Build a config from a Python caller's keywords.

        Args:
            keywords: Field values, where `None` selects the default. `flagfile` names a file of
                further values, which the other keywords override.

        Raises:
            UserError: A keyword is unknown, or a value is invalid.
        """
        values = {name: value for name, value in keywords.items() if value is not None}
        options = cls.get_options()
        if flagfile := values.pop("flagfile", None):
            values = read_flagfile_options(str(flagfile), options) | values
        for name in values.keys() - options.keys():
            hint = "".join(f" Did you mean {x}?" for x in get_close_matches(name, options, 1))
            raise UserError(f"{cls.command} has no option '{name}'.{hint}")
        return cls(**values)

    def to_flags(self) -> dict[str, str]:
        """Return the text of each set field that can change a result, as in `run.flags`."""
        values = {
            name: getattr(self, name) for name, o in self.get_options().items() if o.is_recorded
        }
        return {name: format_value(v) for name, v in values.items() if v is not None and v != ()}

    @property
    def output_directory(self) -> Path:
        if not self.out:
            raise UserError(f"{self.command} requires --out, the directory to write to.")
        return Path(self.out).expanduser()


def format_value(value: object) -> str:
    """Return a field's value as flag text."""
    if not isinstance(value, tuple):
        return str(value)
    csv.writer(line := io.StringIO()).writerow(map(str, value))
    return line.getvalue().strip()


@dataclass(frozen=True, kw_only=True)
class SelectionConfig(Config):
    """Which images of the data are used."""

    split: str | None = define_text(
        None, "The split of the data. By default train for training, else test or val."
    )
    limit: int | None = define_integer(None, "Use only the first N images.", 1)


@dataclass(frozen=True, kw_only=True)
class RunConfig(Config):
    """How a command that runs a model executes."""

    seed: int = define_integer(0, "The seed of every random choice.", 0, 2**31 - 1)
    batch_size: int = define_integer(8, BATCH_SIZE_HELP, 1, is_recorded=False)
    strategy: str = define_text(
        "mirrored",
        "mirrored (every local GPU, or else every core), mirrored:N, single, or multi_worker "
        "(from TF_CONFIG or SLURM).",
        is_recorded=False,
    )
    precision: str = define_choice("float32", PRECISION_HELP, PRECISIONS)


@dataclass(frozen=True, kw_only=True)
class TrainingConfig(RunConfig):
    """What every command that trains has. `None` stands for a default that depends on others."""

    batch_size: int = define_integer(8, BATCH_SIZE_HELP, 1)
    precision: str = define_choice("auto", PRECISION_HELP, PRECISIONS)
    val_data: str | None = define_text(
        None, "Validation data, in the syntax of --data. By default a seeded tenth of --data."
    )
    micro_batch_size: int | None = define_integer(
        None,
        "The most images that a device holds at once. It accumulates the gradients of several such "
        "passes for each update. By default there is one pass.",
        1,
        is_recorded=False,
    )
    weight_decay: float = define_float(5e-4, "The weight decay of convolution kernels.", 0)
    validations: int = define_integer(4, "The number of validations in each phase.", 1)
    checkpoint_seconds: float = define_float(
        30, "The interval between checkpoints, in seconds.", 0, is_recorded=False
    )


@dataclass(frozen=True, kw_only=True)
class GateConfig(Config):
    """Thresholds that every scored row must reach. A finished run can be judged with others."""

    min_recall: float | None = define_threshold(
        "Exit with status 3 if any row's recall, at a score of 0.25, is lower: 0.8 or 80%."
    )
    min_ap50: float | None = define_threshold(
        "Exit with status 3 if any row's AP50 is lower: 0.8 or 80%."
    )

    @property
    def has_gate(self) -> bool:
        return self.min_recall is not None or self.min_ap50 is not None


@dataclass(frozen=True, kw_only=True)
class ReportConfig(Config):
    runs: tuple[str, ...] = define_list(
        (), "The run directories, which may also be given as positional arguments."
    )

    def check_combinations(self) -> None:
        super().check_combinations()
        if not self.runs:
            raise UserError("report requires run directories: --runs=DIR,DIR.")
