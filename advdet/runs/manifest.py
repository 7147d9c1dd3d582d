"""`run.flags`: everything that decides a run's results, and its migration from format 1."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from advdet.config.base import Config
from advdet.config.flagfiles import FORMAT_1_RESIZE_FLAG
from advdet.errors import UserError
from advdet.utils.file_io import read_text

FORMAT = "2"  # of the directory as a whole
FLAGS_FILE = "run.flags"
_ALGORITHM_KEYS = ("audit",)  # fingerprints of our own code, not of the user's input
_ORIGIN_KEY = "migrated_from_format"
# Format 2 extends a fingerprint of format 1 by this suffix, which covers the content.
_CONTENT_SUFFIX = re.compile(r"\.[0-9a-f]{8}\b")


@dataclass(frozen=True)
class RunManifest:
    """A run's command, flags and inputs.

    Attributes:
        command: Such as "apm-tf train".
        flags: The text of each flag that can change a result.
        fingerprints: Hashes of the weights and data that the flags name.
        format: The directory's format.
        is_migrated: The run started in format 1, whose defaults it keeps.
    """

    command: str
    flags: Mapping[str, str]
    fingerprints: Mapping[str, str]
    format: str = FORMAT
    is_migrated: bool = False

    @staticmethod
    def from_config(config: Config, fingerprints: Mapping[str, str]) -> RunManifest:
        return RunManifest(config.command, config.to_flags(), fingerprints)

    def to_text(self) -> str:
        """Return a flagfile that repeats the run."""
        heading = {"format": self.format, "command": self.command, **self.fingerprints}
        if self.is_migrated:
            heading[_ORIGIN_KEY] = "1"
        lines = [f"# {key}: {value}" for key, value in heading.items()]
        lines += [f"--{name}={value}" for name, value in sorted(self.flags.items())]
        return "\n".join(lines) + "\n"

    def check_resumes(self, stored: RunManifest, directory: Path) -> None:
        """Raise `UserError` unless this run is the `stored` one in `directory`."""
        if stored.format not in ("1", FORMAT):
            raise UserError(
                f"--out={directory} has format {stored.format}; upgrade advdet to resume it."
            )
        current = self._convert_to_format_1(stored) if stored.format == "1" else self
        prefix = f"Cannot resume --out={directory}:"
        # A changed flag explains a changed fingerprint, so flags are compared first.
        before, after = (
            {"command": m.command} | {f"--{name}": text for name, text in m.flags.items()}
            for m in (stored, current)
        )
        for key in sorted(before | after, key=lambda key: (key != "command", key)):
            if before.get(key) != after.get(key):
                raise UserError(
                    f"{prefix} it holds a run with other settings ({key} was "
                    f"{before.get(key, 'unset')}, now {after.get(key, 'unset')}). "
                    "Use a new directory."
                )
        for key in sorted({*stored.fingerprints, *current.fingerprints}):
            if stored.fingerprints.get(key) != current.fingerprints.get(key):
                cause = f"the content of its {key.replace('_', ' ')} has changed"
                if key == "data" and stored.format == "1":
                    cause += (
                        ", or version 0.5.0 selected other images or class names than the data "
                        "declares (see CHANGELOG.md)"
                    )
                if key in _ALGORITHM_KEYS:
                    cause = (
                        f"its {key} ran other attacks than this version's (see CHANGELOG.md). "
                        "If it has finished, `report` still shows it"
                    )
                raise UserError(f"{prefix} {cause}. Use a new directory.")

    def _convert_to_format_1(self, stored: RunManifest) -> RunManifest:
        """Return what format 1 would have stored for this run."""
        flags = {k: v for k, v in self.flags.items() if f"--{k}={v}" != FORMAT_1_RESIZE_FLAG}
        fingerprints = {
            key: _CONTENT_SUFFIX.sub("", value)
            for key, value in self.fingerprints.items()
            if key in stored.fingerprints
        }
        return replace(self, flags=flags, fingerprints=fingerprints)


def read_manifest(directory: Path) -> RunManifest | None:
    """Return the manifest in `directory`, or `None` if it has no `run.flags`."""
    if not (path := directory / FLAGS_FILE).is_file():
        return None
    heading, flags = {}, {}
    for line in read_text(path).splitlines():
        if line.startswith("# "):
            key, _, heading[key] = line[2:].partition(": ")
        elif line:
            name, _, flags[name] = line.removeprefix("--").partition("=")
    format_, command = heading.pop("format", "1"), heading.pop("command", "unset")
    is_migrated = heading.pop(_ORIGIN_KEY, format_) == "1"
    return RunManifest(command, flags, heading, format_, is_migrated)


def is_format_1_run(config: Config) -> bool:
    """Return whether `config` resumes a run that started in format 1."""
    stored = read_manifest(config.output_directory) if config.out else None
    return stored is not None and stored.is_migrated
