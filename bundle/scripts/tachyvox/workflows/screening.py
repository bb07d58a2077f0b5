"""What inference leaves for a check by eye: flags.csv and the contact sheet."""

import logging
from collections.abc import Mapping, Sequence

from tachyvox.engine.notes import Notes
from tachyvox.errors import counted, listing
from tachyvox.formats.tables import write_rows
from tachyvox.outputs import Outputs
from tachyvox.report.blocks import gallery
from tachyvox.report.page import Section, write_page

logger = logging.getLogger(__name__)

SHEET_CASES = 200
FLAGS_FILE, SHEET_FILE = "flags.csv", "contact_sheet.html"
Flags = Mapping[str, Sequence[str]]


def flag_warning(flags: Flags, heading: str) -> str:
    return listing(heading, (f"{case}: {'; '.join(flags[case])}" for case in sorted(flags)))


def write_flags(outputs: Outputs, flags: Flags) -> None:
    """A row for each reason."""
    if flags:
        logger.warning(
            flag_warning(flags, f"Check {counted(len(flags), 'case')} by eye; see {outputs.folder / FLAGS_FILE}:")
        )
    write_list(outputs, FLAGS_FILE, [{"case": case, "flag": one} for case in sorted(flags) for one in flags[case]])


def write_list(outputs: Outputs, name: str, rows: Sequence[Mapping[str, str]]) -> None:
    """With nothing to list there is no file, and one from an earlier command goes. Someone's own stays as it is."""
    outputs.remove([name])
    if rows and (outputs.folder / name).exists():
        logger.warning("%s is not ours, or was edited, so it was left alone.", outputs.folder / name)
    elif rows:
        with outputs.writing() as folder:
            write_rows(folder / name, rows)


def write_contact_sheet(outputs: Outputs, notes: Notes, cases: int, model: str) -> None:
    examples = notes.examples
    count = f"{counted(cases, 'case')}" if len(examples) >= cases else f"{len(examples)} of {cases} cases are shown"
    flagged = f"{len(notes.flags)} flagged, which come first" if notes.flags else "none is flagged"
    section = Section("Predictions", [gallery(examples, notes.flags, compact=True)])
    with outputs.writing() as folder:
        write_page(folder / SHEET_FILE, "Contact sheet", f"Model {model}. {count}; {flagged}.", [section])
    logger.info("The contact sheet is %s", outputs.folder / SHEET_FILE)
