"""A table of formatted strings, which every output format is rendered from."""

from collections.abc import Sequence
from dataclasses import dataclass

from rich.table import Table
from rich.text import Text

from advdet.utils import console


@dataclass(frozen=True, kw_only=True)
class TextTable:
    """A table whose cells are already formatted.

    Attributes:
        title: The heading or caption.
        header: The column headings.
        rows: Each has one cell per column.
        note: An explanation, displayed below the table in HTML.
        label_column_count: The number of leading columns that hold labels, not numbers.
    """

    title: str = ""
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""
    label_column_count: int = 1


def print_table(table: TextTable) -> None:
    """Print `table` to standard output, without its note. Cells are never parsed as markup."""
    rich_table = Table(title=Text(table.title), title_justify="left")
    for heading in table.header:
        rich_table.add_column(Text(heading), overflow="fold")
    for row in table.rows:
        rich_table.add_row(*map(Text, row))
    console.output.print(rich_table)
