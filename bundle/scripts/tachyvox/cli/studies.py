"""The commands that draw a conclusion from several runs."""

import logging
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)

CROSSVAL_HELP = (
    "Trains CV/fold_0, CV/fold_1, ... and scores each on its own validation cases. Repeat the command to continue. "
    "With --fold N it does only that fold, and the last to finish pools the scores. It takes train's settings, "
    "below, and those of evaluate that shape the scores, such as --group_by and --mirror."
)


def crossval(given: dict[str, Any]) -> None:
    from tachyvox.studies.crossval import cross_validate

    cross_validate(given)


def compare(*results: Path, output_dir: Path | None = None) -> None:
    """Give the paired differences between results on the same cases.

    Usage: tachyvox compare BASELINE OTHER [OTHER ...] [--output_dir FOLDER]

    Each is the output_dir of evaluate or crossval, or a metrics.csv. Every other is set against the first, on the
    cases that all have, with 95% bootstrap intervals over subjects.

      --output_dir  Also write comparison.csv, and comparison.html with plots, to this folder.
    """
    from tachyvox.studies.compare import compare_results
    from tachyvox.studies.comparison_output import PAGE, TABLE, as_text, write_comparison

    comparison = compare_results(results)
    logger.info("%s\n", as_text(comparison))
    for note in comparison.notes:
        logger.warning("%s", note)
    if output_dir:
        write_comparison(comparison, output_dir)
        logger.info("The plots are in %s, and every figure in %s beside it.", output_dir / PAGE, TABLE)
    else:
        logger.info("Add --output_dir FOLDER for every figure as CSV, and a page with plots.")
