"""The commands that apply a model: predict and evaluate. Each runs its YAML file's loop, and writes what it noted."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from tachyvox.case import Cohort
from tachyvox.engine.evaluator import LoopOutput, Notes, SupervisedEvaluator, sparing_results
from tachyvox.errors import UserError, counted, listing
from tachyvox.formats.tables import write_rows
from tachyvox.left_out import LEFT_OUT_FILE, in_rows
from tachyvox.models.trained_model import TrainedModel
from tachyvox.outputs import FolderLock, Outputs
from tachyvox.report import scores
from tachyvox.report.blocks import facts, gallery
from tachyvox.report.page import Section, write_page
from tachyvox.report.scores import IN_TRAINING, RESULT_FILES, score_outputs
from tachyvox.report.sections import write_score_page
from tachyvox.runs.folder import CROSSVAL_RECORD, RunFolder
from tachyvox.settings import Settings
from tachyvox.system.atomic import require_writable
from tachyvox.system.redaction import without_folders
from tachyvox.tasks import task_class
from tachyvox.workflows.config import Nodes
from tachyvox.workflows.leakage import leak_warning, leaks, seen_by
from tachyvox.workflows.provenance import provenance, provenance_in_words
from tachyvox.workflows.runner import running

logger = logging.getLogger(__name__)

FLAGS_FILE, SHEET_FILE = "flags.csv", "contact_sheet.html"
Flags = Mapping[str, Sequence[str]]


def predict() -> dict[str, Any]:
    """Writes a prediction for each scan, and returns how many there are and which deserve a look."""
    started = time.perf_counter()
    with running() as node, _output_locked(node) as settings:
        group, cohort, trained = node("group"), node("setup::cohort"), node("trained")
        outputs = Outputs(settings.output, "predict")
        group.on_rank_zero(lambda: outputs.require_free([SHEET_FILE] * settings.contact_sheet))
        evaluator = _run_loop(node)
        flagged = group.on_rank_zero(lambda: _write_lists(evaluator, cohort, settings, trained))
        return {**evaluator.state.metrics, "flagged": flagged, "seconds": _seconds(evaluator, "writing", started)}


def evaluate() -> dict[str, Any]:
    """Scores a model or existing predictions, writes the tables and the report, and returns the summary."""
    started = time.perf_counter()
    with running() as node, _output_locked(node) as settings:
        group, cohort, trained, folder = node("group"), node("setup::cohort"), node("trained"), settings.output
        if (folder / CROSSVAL_RECORD).exists():
            raise UserError(f"{folder} holds a cross-validation's scores. Choose another output_dir.")
        group.on_rank_zero(lambda: score_outputs(folder, "evaluate").require_free([*RESULT_FILES, _page(folder)]))
        seen = group.on_rank_zero(lambda: seen_by([member.folder for member in trained.members] if trained else []))
        evaluator = _run_loop(node)
        output = cast(LoopOutput, evaluator.latest)
        leaked = leaks(seen, cohort, group.on_rank_zero(lambda: output.notes.traits), group)
        made = provenance("evaluate", node("request"), group)
        summary = group.on_rank_zero(lambda: _write_scores(output, cohort, settings, trained, leaked, made))
        return {**summary, "seconds": _seconds(evaluator, "scoring", started)}


@contextmanager
def _output_locked(node: Nodes) -> Iterator[Settings]:
    """Keeps other commands out of the output folder, once the model and the cases have been accepted."""
    settings: Settings = node("request").settings
    lock = FolderLock(settings.output)
    node("setup::cohort"), node("setup::predictor")
    try:
        node("group").on_rank_zero(lock.take)
        require_writable(settings.output)
        yield settings
    finally:
        lock.release()


def _run_loop(node: Nodes) -> SupervisedEvaluator:
    runs_network = node("setup::predictor") and node("group").is_rank_zero
    if runs_network:
        logger.info("Model: %s", node("trained").name)
    node("setup::loop")
    node.build_overrides(node("request"))
    evaluator = node("evaluator")
    if runs_network:
        logger.info("Precision: %s.", evaluator.precision)
    dataset = evaluator.loader.dataset
    dataset.transform = evaluator.stopwatch.timing("reading", dataset.transform)
    evaluator.run()
    return evaluator


def _seconds(evaluator: SupervisedEvaluator, last_stage: str, started: float) -> dict[str, float]:
    """Logs and returns each stage's seconds, in the process that spent most on it."""
    own = (evaluator.stopwatch.seconds[stage] for stage in ("reading", "network", "finishing"))
    reading, network, finishing, wall = evaluator.group.largest(*own, time.perf_counter() - started)
    if evaluator.group.is_rank_zero:
        parts = f"reading {reading:.1f} s, network {network:.1f} s, {last_stage} {finishing:.1f} s"
        logger.info("Took %.1f s: %s, which overlap.", wall, parts)
    return {"reading": reading, "network": network, last_stage: finishing, "wall": wall}


def _page(folder: Path) -> str:
    return "scores.html" if RunFolder(folder).record.exists() else "report.html"  # a run has its own


def _write_scores(
    output: LoopOutput,
    cohort: Cohort,
    settings: Settings,
    trained: TrainedModel | None,
    leaked: Mapping[str, str],
    made: Mapping[str, Any],
) -> dict[str, Any]:
    kind, flags = task_class(cohort.task), output.notes.flags
    columns = scores.group_columns(cohort.cases, settings.group_by)
    board, rows = kind.scoreboard(), scores.score_rows(kind.case_rows(output.results), columns)
    rows = [{**row, IN_TRAINING: int(row["case"] in leaked)} for row in rows] if leaked else rows
    summary = {**board.summarise(fair := scores.unseen(rows), columns), **kind.headline(fair, cohort, settings)}
    warnings = [leak_warning(leaked, len(cohort.cases))] if leaked else []
    warnings += [_flag_warning(flags, f"The training data is unlike {counted(len(flags), 'case')}:")] if flags else []
    for warning in warnings:
        logger.warning(warning)
    if warnings:
        summary |= {"warnings": warnings, IN_TRAINING: list(leaked)}
    if len(fair) < len(rows):
        summary["with_cases_in_training"] = {"cases": len(cohort.cases), "metrics": board.summarise(rows)["metrics"]}
    outputs, page = Outputs(settings.output, "evaluate"), settings.output / _page(settings.output)
    summary = scores.write_results(outputs, summary, rows, cohort.left_out)
    with sparing_results(str(page)), outputs.writing() as stage:
        files, model = settings.predictions, trained and trained.public_name
        scored = f"the predictions in {files.name}" if files else f"the model {model}"
        subtitle = f"Evaluation of {scored} on {', '.join(root.name for root in settings.roots)}"
        ending = [Section("Provenance", [facts(provenance_in_words(made))])]
        parts = board.worst_cases(fair), output.notes.examples, board.sections(summary), ending
        write_score_page(stage / page.name, outputs.folder.name, subtitle, summary, *parts)
        logger.info("The report is %s", page)
    return summary


def _write_lists(evaluator: SupervisedEvaluator, cohort: Cohort, settings: Settings, trained: TrainedModel) -> Flags:
    """Writes what prediction leaves for a check by eye, and returns the flags. Then refuses the scans that failed."""
    output, outputs = cast(LoopOutput, evaluator.latest), Outputs(settings.output, "predict")
    failed = {name: without_folders(problem, settings.roots) for name, problem in output.failed.items()}
    if flags := output.notes.flags:
        heading = f"Check {counted(len(flags), 'case')} by eye; see {outputs.folder / FLAGS_FILE}:"
        logger.warning(_flag_warning(flags, heading))
    _write_list(outputs, FLAGS_FILE, [{"case": case, "flag": one} for case in sorted(flags) for one in flags[case]])
    _write_list(outputs, LEFT_OUT_FILE, in_rows({**cohort.left_out, **failed}))
    if settings.contact_sheet:
        with sparing_results("The contact sheet"):
            _write_contact_sheet(outputs, output.notes, len(cohort.cases), trained.public_name)
    elif output.results:
        outputs.remove([SHEET_FILE])  # it shows earlier predictions
    evaluator.loop.require_no_failure(output.failed)
    return dict(sorted(flags.items()))


def _flag_warning(flags: Flags, heading: str) -> str:
    return listing(heading, (f"{case}: {'; '.join(flags[case])}" for case in sorted(flags)))


def _write_list(outputs: Outputs, name: str, rows: Sequence[Mapping[str, str]]) -> None:
    """Writes a list, or with no rows removes an earlier command's. Someone's own file stays as it is."""
    outputs.remove([name])
    if rows and (outputs.folder / name).exists():
        logger.warning("%s is not ours, or was edited, so it was left alone.", outputs.folder / name)
    elif rows:
        with outputs.writing() as folder:
            write_rows(folder / name, rows)


def _write_contact_sheet(outputs: Outputs, notes: Notes, cases: int, model: str) -> None:
    examples = notes.examples
    count = counted(cases, "case") if len(examples) >= cases else f"{len(examples)} of {cases} cases are shown"
    flagged = f"{len(notes.flags)} flagged, which come first" if notes.flags else "none is flagged"
    section = Section("Predictions", [gallery(examples, notes.flags, compact=True)])
    with outputs.writing() as folder:
        write_page(folder / SHEET_FILE, "Contact sheet", f"Model {model}. {count}; {flagged}.", [section])
    logger.info("The contact sheet is %s", outputs.folder / SHEET_FILE)
