"""What inference leaves for a check by eye: flags.csv and the contact sheet."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from tachyvox.engine.notes import Notes
from tachyvox.errors import listing
from tachyvox.formats.tables import write_rows
from tachyvox.report.blocks import gallery
from tachyvox.report.page import Section, write_page

logger = logging.getLogger(__name__)

SHEET_CASES = 200
FLAGS_FILE, FLAGS_HEADER = "flags.csv", b"case,flag\n"
Flags = Mapping[str, Sequence[str]]


def flag_warning(flags: Flags, heading: str) -> str:
    return listing(heading, (f"{case}: {'; '.join(flags[case])}" for case in sorted(flags)))


def write_flags(folder: Path, flags: Flags) -> None:
    """A row for each reason. With nothing to flag there is no file, and one from an earlier command goes."""
    path = folder / FLAGS_FILE
    is_ours = path.is_file() and path.read_bytes().startswith(FLAGS_HEADER)
    may_write = is_ours or not path.exists()
    if flags:
        where = f"they are listed in {path}" if may_write else f"{path} is another's file, and was left alone"
        logger.warning(flag_warning(flags, f"Check {len(flags)} case(s) by eye; {where}:"))
    if flags and may_write:
        write_rows(path, [{"case": case, "flag": reason} for case in sorted(flags) for reason in flags[case]])
    elif is_ours:
        path.unlink()


def write_contact_sheet(folder: Path, notes: Notes, cases: int, model: str) -> None:
    path, examples = folder / "contact_sheet.html", notes.examples
    count = f"{cases} case(s)" if len(examples) >= cases else f"{len(examples)} of {cases} cases are shown"
    flagged = f"{len(notes.flags)} flagged, which come first" if notes.flags else "none is flagged"
    section = Section("Predictions", [gallery(examples, notes.flags, compact=True)])
    write_page(path, "Contact sheet", f"Model {model}. {count}; {flagged}.", [section])
    logger.info("The contact sheet is %s", path)
