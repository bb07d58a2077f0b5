"""Training's job, stopping before it trains: all that is wrong with a dataset, what it holds, and the plan for it."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tachyvox.data.caching import discard_decoded
from tachyvox.data.prefetch import divide
from tachyvox.data.preprocessed import Item
from tachyvox.distributed import Group
from tachyvox.draws import spread
from tachyvox.errors import counted, listed_at_most, listing
from tachyvox.outputs import Outputs
from tachyvox.planning.traits import outliers, trait_table
from tachyvox.report.blocks import gallery, table
from tachyvox.report.page import Section, shown, write_page
from tachyvox.report.pictures import Example
from tachyvox.report.sections import left_out_section
from tachyvox.system.atomic import require_writable
from tachyvox.system.machine import GB
from tachyvox.tasks.base import Task
from tachyvox.tasks.fitting import plan_memory
from tachyvox.workflows.announcements import announce_plan
from tachyvox.workflows.config import Request
from tachyvox.workflows.groundwork import Groundwork

logger = logging.getLogger(__name__)

PAGE = "labels.html"
MOST_SHOWN = 200


class CheckingJob:
    def __init__(self, request: Request, group: Group) -> None:
        self._group, folder = group, request.settings.output_dir
        if folder:
            require_writable(folder)
            Outputs(folder, "check").require_free([PAGE])
        limit = listed_at_most.set(None)
        try:
            self._work = Groundwork(request, group)
            self._work.survey()
            try:
                self._check(folder)
            finally:
                discard_decoded(self._work.disk, self._work.stats.values())
        finally:
            listed_at_most.reset(limit)
        self.result = {"cases": len(self._work.stats)}

    def close(self) -> None:
        pass

    def _check(self, folder: Path | None) -> None:
        work = self._work
        traits, odd = trait_table(work.stats), outliers(work.stats)
        self._show("Sizes and spacings (mm, or pixels), and intensities:", traits)
        self._say(
            listing("Unlike the other cases:", (f"{name}: {'; '.join(odd[name])}" for name in odd))
            if odd
            else "No case is unlike the others."
        )
        work.require_usable()
        work.choose_split()
        task = work.kind(self._group.on_rank_zero(work.make_plan))
        self._group.on_rank_zero(lambda: task.check(work.planner_input()))
        classes = task.class_frequencies(list(work.cohort.cases), work.stats)
        self._show("Classes:", classes)
        self._group.on_rank_zero(lambda: announce_plan(task, work.split))
        self._group.on_rank_zero(lambda: plan_memory(task, work.planner_input(), self._group.hardware))
        nbytes = sum(item.nbytes for items in work.items(task) for item in items)
        self._say(f"The cache would hold {nbytes / GB:.3g} GB." if task.worth_caching else "This data needs no cache.")
        if folder:
            sections = [
                Section(
                    "Cases", [gallery(self._examples(task, odd), odd, compact=True)], "As training would see them."
                ),
                Section("Classes", [table(classes)]),
                left_out_section(work.left_out),
                Section("Sizes, spacings and intensities", [table(traits)]),
            ]
            subtitle = f"{counted(len(work.stats), 'case')}; at most {MOST_SHOWN} are shown, the unusual ones first"
            self._group.on_rank_zero(lambda: _write(folder, subtitle, sections))
            self._say(f"The labels are shown over their images in {folder / PAGE}")
        self._say("Nothing stands in the way of training.")

    def _examples(self, task: Task, odd: Mapping[str, Any]) -> list[Example]:
        work, preprocess = self._work, task.preprocess(self._work.disk)
        by_name = {case.name: case for case in work.cohort.cases}
        names = [*odd, *spread([name for name in by_name if name not in odd], max(1, MOST_SHOWN - len(odd)))]

        def example(name: str) -> Example:
            items: Sequence[Item] = task.items([by_name[name]], work.stats, training=False)
            item = items[len(items) // 2]  # the middle slice, where a case has several
            return Example(name, ", ".join(item.case.classes), task.panels(item, preprocess(item)))

        return divide(example, names[:MOST_SHOWN], self._group, "Drawing")

    def _show(self, heading: str, rows: Sequence[Mapping[str, Any]]) -> None:
        if rows:
            cells = [list(rows[0]), *([shown(value) for value in row.values()] for row in rows)]
            widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
            self._say(listing(heading, ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)))

    def _say(self, text: str) -> None:
        if self._group.is_rank_zero:
            logger.info("%s", text)


def _write(folder: Path, subtitle: str, sections: Sequence[Section]) -> None:
    with Outputs(folder, "check").writing() as stage:
        write_page(stage / PAGE, "Labels over their images", subtitle, sections)
