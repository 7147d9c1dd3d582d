"""Writes `report.html`, a page that embeds its images."""

import base64
from collections.abc import Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2

from advdet.reporting.formatting import format_interval, format_percent, get_ap50_interval
from advdet.runs.results_io import list_figure_files
from advdet.structures.records import get_recall
from advdet.utils import console
from advdet.utils.file_io import write_text

REPORT_FILE = "report.html"


class FigureEmbedder:
    """Embeds figures up to a total of `max_bytes`, and links the rest, to bound a page's size.

    Attributes:
        linked_count: The number of figures so far that are not embedded.
    """

    def __init__(self, directory: Path, max_bytes: int) -> None:
        self._directory, self._remaining_bytes = directory.resolve(), max_bytes
        self.linked_count = 0

    def build_urls(self, owner: Mapping[str, Any]) -> list[str]:
        """Return a URL for each existing file in `owner["figures"]`, all embedded or all linked."""
        paths = list_figure_files(self._directory, owner)
        byte_count = sum(path.stat().st_size for path in paths)
        if byte_count > self._remaining_bytes:
            self.linked_count += len(paths)
            return [quote(path.relative_to(self._directory).as_posix()) for path in paths]
        self._remaining_bytes -= byte_count
        return [f"data:image/jpeg;base64,{_encode_base64(path.read_bytes())}" for path in paths]


def _encode_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def write_html_report(directory: Path, package: str, **variables: object) -> None:
    """Render a package's report template into `directory`, and print the file's path.

    Args:
        directory: The run directory. The `figures` of records are relative to it.
        package: The package that has `assets/report.html`. The template can use advdet's
            `page.html` and `text_table.html`.
        **variables: The template's variables. They are HTML-escaped when rendered.
    """
    template = _create_environment(directory, package).get_template(REPORT_FILE)
    write_text(directory / REPORT_FILE, template.render(**variables))
    console.print_result(f"Report: {directory / REPORT_FILE}")


@lru_cache(maxsize=1)  # compiling the templates takes longer than rendering them
def _create_environment(directory: Path, package: str) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(
            [jinja2.PackageLoader(name, "assets") for name in (package, "advdet")]
        ),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        format_percent=format_percent,
        format_ap50_interval=lambda record: format_interval(get_ap50_interval(record)),
        get_recall=get_recall,
        encode_base64=_encode_base64,
        list_figure_files=partial(list_figure_files, directory),
        read_figures=lambda record: [
            path.read_bytes() for path in list_figure_files(directory, record)
        ],
    )
    return environment
