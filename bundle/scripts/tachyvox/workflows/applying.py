"""The commands that apply a model: predict and evaluate. Each runs its YAML file's loop, and writes what it noted."""

import logging
import time
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from tachyvox.case import Cohort
from tachyvox.engine.evaluator import LoopOutput, SupervisedEvaluator
from tachyvox.engine.notes import Notes, sparing_results
from tachyvox.errors import UserError, counted, listing, require_all
from tachyvox.left_out import in_lines
from tachyvox.models.trained_model import TrainedModel
from tachyvox.outputs import FolderLock, Outputs
from tachyvox.report import scores
from tachyvox.report.blocks import facts
from tachyvox.report.doubts import DoubtfulLabels
from tachyvox.report.page import Section
from tachyvox.report.pictures import Card
from tachyvox.report.scores import IN_TRAINING, RESULT_FILES, Rows, score_outputs
from tachyvox.report.sections import write_score_page
from tachyvox.runs.folder import CROSSVAL_RECORD, RunFolder
from tachyvox.settings import Settings
from tachyvox.system.atomic import require_writable
from tachyvox.tasks import task_class
from tachyvox.tasks.base import Task
from tachyvox.workflows import review
from tachyvox.workflows.config import Nodes
from tachyvox.workflows.leakage import leak_warning, leaks, seen_by
from tachyvox.workflows.provenance import provenance, provenance_in_words
from tachyvox.workflows.runner import running

logger = logging.getLogger(__name__)


def predict() -> dict[str, Any]:
    """Writes a prediction for each scan of the right kind, and returns how many there are."""
    started = time.perf_counter()
    with running() as node, _output_locked(node) as settings:
        group, cohort, trained = node("group"), node("setup::cohort"), node("trained")
        group.on_rank_zero(lambda: review.require_room(settings))
        evaluator = _run_loop(node)
        output, loop = cast(LoopOutput, evaluator.latest), evaluator.loop
        group.on_rank_zero(lambda: review.write_review(output, cohort, settings, trained))
        seconds = _seconds(evaluator, "writing", started)
        checks = lambda: loop.require_no_failure(output.failed), lambda: review.require_none_held(output, settings)
        group.on_rank_zero(lambda: require_all(*checks))
        return {**evaluator.state.metrics, "seconds": seconds}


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
    kind, odd = task_class(cohort.task), dict(sorted(output.notes.oddities.items()))
    columns = scores.group_columns(cohort.cases, settings.group_by)
    board, rows = kind.scoreboard(), scores.score_rows(kind.case_rows(output.results), columns)
    rows = [{**row, IN_TRAINING: int(row["case"] in leaked)} for row in rows] if leaked else rows
    summary = {**board.summarise(fair := scores.unseen(rows), columns), **kind.headline(fair, cohort, settings)}
    warnings = [leak_warning(leaked, len(cohort.cases))] if leaked else []
    warnings += [listing(f"The training data is unlike {counted(len(odd), 'case')}:", in_lines(odd))] if odd else []
    for warning in warnings:
        logger.warning(warning)
    if warnings:
        summary |= {"warnings": warnings, IN_TRAINING: list(leaked)}
    if len(fair) < len(rows):
        summary["with_cases_in_training"] = {"cases": len(cohort.cases), "metrics": board.summarise(rows)["metrics"]}
    outputs, page = Outputs(settings.output, "evaluate"), settings.output / _page(settings.output)
    summary = scores.write_results(outputs, summary, rows, cohort.left_out)
    doubtful = _write_doubts(kind, output.notes, fair, leaked, outputs)
    with sparing_results(str(page)), outputs.writing() as stage:
        files, model = settings.predictions, trained and trained.public_name
        scored = f"the predictions in {files.name}" if files else f"the model {model}"
        subtitle = f"Evaluation of {scored} on {', '.join(root.name for root in settings.roots)}"
        ending = [Section("Provenance", [facts(provenance_in_words(made))])]
        parts = (
            board.worst_cases(fair),
            output.notes.worst.examples,
            [doubtful.section(), *board.sections(summary)],
            ending,
        )
        write_score_page(stage / page.name, outputs.folder.name, subtitle, summary, *parts)
        logger.info("The report is %s", page)
    return summary


def _write_doubts(
    kind: type[Task], notes: Notes, fair: Rows, leaked: Container[str], outputs: Outputs
) -> DoubtfulLabels:
    """Writes and returns the doubts of the unseen cases. A fold also stores them, to be pooled."""
    unseen = {name: doubt for name, doubt in notes.doubts.items() if name not in leaked}
    noted = DoubtfulLabels(unseen, tuple(map(Card.of, notes.doubted.examples)))
    if RunFolder(outputs.folder.parent).is_fold:
        noted.store(outputs.folder)
    doubtful = noted.only(kind.doubts(fair, unseen))
    doubtful.write_table(outputs)
    return doubtful
