"""Stored records and record mutations for the tests of both reporters."""

import copy
import json
import tarfile
from contextlib import suppress
from pathlib import Path

from advdet.errors import UserError

FORMAT_1_ARCHIVE = Path(__file__).parents[1] / "fixtures/format_1.tar.xz"


def read_format_1_records():
    """Return the records of each finished run in the archive, by run name."""
    with tarfile.open(FORMAT_1_ARCHIVE) as archive:
        return {
            Path(member.name).parent.name: json.load(archive.extractfile(member))["records"]
            for member in archive
            if Path(member.name).match("finished/*/results.json")
        }


def write_all_outputs(reporter, directory, records):
    """Validate and present `records` as the `report` command does, and return the HTML."""
    reporter.check_records(records)
    reporter.write_report(directory, records)
    reporter.write_table_files(directory, [(directory, record) for record in records])
    return (directory / "report.html").read_text()


def generate_mutations(value):
    """Yield copies of a JSON value with one nested item deleted or replaced."""
    if not isinstance(value, dict | list):
        return
    for key in list(value) if isinstance(value, dict) else range(min(len(value), 1)):
        mutated = copy.copy(value)
        del mutated[key]
        yield mutated
        for replacement in (None, "text", [], {}, *generate_mutations(value[key])):
            mutated = copy.copy(value)
            mutated[key] = replacement
            yield mutated


def present_mutated_records(reporter, directory, record, other_records):
    """Present each mutation of `record` that `reporter` accepts, and return their number."""
    accepted = []
    for mutated in generate_mutations(record):
        with suppress(UserError):
            reporter.check_records(records := [mutated, *other_records])
            accepted.append(records)
    for records in accepted:
        write_all_outputs(reporter, directory, records)
    return len(accepted)
