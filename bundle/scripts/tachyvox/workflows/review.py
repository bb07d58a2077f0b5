"""What prediction leaves for a check by eye: quality.csv, the contact sheet, and the scans that got no result."""

import logging
from collections.abc import Mapping, Sequence

from tachyvox.case import Cohort
from tachyvox.engine.evaluator import LoopOutput
from tachyvox.engine.notes import sparing_results
from tachyvox.errors import UserError, counted, listing
from tachyvox.formats.tables import write_rows
from tachyvox.left_out import LEFT_OUT_FILE, in_lines, in_rows
from tachyvox.models.trained_model import TrainedModel
from tachyvox.outputs import Outputs
from tachyvox.quality.verdicts import QUALITY_FILE, Quality, quality_rows
from tachyvox.report.blocks import gallery
from tachyvox.report.page import Section, write_page
from tachyvox.settings import Settings
from tachyvox.system.redaction import without_folders

logger = logging.getLogger(__name__)

SHEET_FILE = "contact_sheet.html"


def require_room(settings: Settings) -> None:
    """Refuses to begin if someone's own or edited file is in the way."""
    Outputs(settings.output, "predict").require_free([QUALITY_FILE, *[SHEET_FILE] * settings.contact_sheet])


def write_review(output: LoopOutput, cohort: Cohort, settings: Settings, trained: TrainedModel) -> None:
    """Writes the tables and the contact sheet, and logs which of this command's predictions deserve a look."""
    outputs = Outputs(settings.output, "predict")
    failed = {name: without_folders(problem, settings.roots) for name, problem in output.failed.items()}
    qualities = {**output.notes.qualities, **{name: Quality(reasons=(problem,)) for name, problem in failed.items()}}
    held = {*held_back(output), *failed}
    rows = quality_rows(qualities, held, trained.task.quality_columns)
    with outputs.writing() as folder:
        write_rows(folder / QUALITY_FILE, rows)
    given = {case.name for case in cohort.cases} - held
    if doubtful := {row["case"]: row["reason"] for row in rows if row["reason"] and row["case"] in given}:
        heading = f"Check {counted(len(doubtful), 'case')} by eye; see {outputs.folder / QUALITY_FILE}:"
        logger.warning(listing(heading, in_lines(doubtful)))
    _write_list(outputs, LEFT_OUT_FILE, in_rows({**cohort.left_out, **failed}))
    if settings.contact_sheet:
        with sparing_results("The contact sheet"):
            _write_contact_sheet(outputs, output, len(given), len(held), trained.public_name)
    elif output.results:
        outputs.remove([SHEET_FILE])  # it shows earlier predictions


def held_back(output: LoopOutput) -> dict[str, str]:
    """Returns the reason for each scan that got no result as it is of the wrong kind."""
    return {item.case.name: outcome.quality.reason for item, outcome in output.results if outcome.is_held}


def require_none_held(output: LoopOutput, settings: Settings) -> None:
    """Refuses once for all the scans of the wrong kind."""
    if held := held_back(output):
        heading = (
            f"Held back {counted(len(held), 'scan')}, as not of the kind that the model was trained on. All are in "
            f"{settings.output / QUALITY_FILE}. To write their results anyway, add --accept_unusual true."
        )
        raise UserError(listing(heading, in_lines(held)))


def _write_list(outputs: Outputs, name: str, rows: Sequence[Mapping[str, str]]) -> None:
    """Writes a list, or with no rows removes an earlier command's. Someone's own file stays as it is."""
    outputs.remove([name])
    if rows and (outputs.folder / name).exists():
        logger.warning("%s is not ours, or was edited, so it was left alone.", outputs.folder / name)
    elif rows:
        with outputs.writing() as folder:
            write_rows(folder / name, rows)


def _write_contact_sheet(outputs: Outputs, output: LoopOutput, cases: int, held: int, model: str) -> None:
    examples = output.notes.worst.examples
    count = counted(cases, "case") if len(examples) >= cases else f"{len(examples)} of {cases} cases"
    others = f" {QUALITY_FILE} also lists {counted(held, 'scan')} without a result." if held else ""
    reasons = {name: quality.reasons for name, quality in output.notes.qualities.items()}
    section = Section("Predictions", [gallery(examples, reasons, compact=True)])
    with outputs.writing() as folder:
        write_page(folder / SHEET_FILE, "Contact sheet", f"Model {model}. {count}, the worst first.{others}", [section])
    logger.info("The contact sheet is %s", outputs.folder / SHEET_FILE)
