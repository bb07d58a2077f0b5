"""The commands that go through training's stages without leaving a run: check and profile."""

import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tqdm import tqdm

from tachyvox.case import Case
from tachyvox.data.datasets import PersistentDataset, discard_decoded
from tachyvox.data.prefetch import divide
from tachyvox.distributed import Group
from tachyvox.draws import spread
from tachyvox.engine.handlers import HIGH_WAIT, remedy
from tachyvox.engine.precision import Precision
from tachyvox.engine.profiling import StepProfile, profile_steps
from tachyvox.engine.trainer import SupervisedTrainer
from tachyvox.errors import counted, listed_at_most, listing
from tachyvox.outputs import Outputs
from tachyvox.planning.fingerprint import Fingerprint, outliers, trait_table
from tachyvox.report.blocks import gallery, table
from tachyvox.report.page import Section, shown, write_page
from tachyvox.report.pictures import Example
from tachyvox.report.sections import left_out_section
from tachyvox.runs.folder import Limits
from tachyvox.settings import Settings
from tachyvox.system.atomic import require_writable
from tachyvox.system.machine import GB
from tachyvox.tasks.base import Preprocess, Task
from tachyvox.workflows.run_report import announce_plan
from tachyvox.workflows.runner import running
from tachyvox.workflows.stages import RunContext
from tachyvox.workflows.training import build_trainer

logger = logging.getLogger(__name__)

PAGE = "labels.html"
MOST_SHOWN = 200

NOTABLE_SHARE = 0.2


def check() -> dict[str, Any]:
    """Says all that is wrong with a dataset, what it holds, and how it would be planned."""
    with running() as node, ExitStack() as stack:
        run: RunContext = node("setup::run")
        if folder := run.settings.output_dir:
            require_writable(folder)
            Outputs(folder, "check").require_free([PAGE])
        stack.callback(listed_at_most.reset, listed_at_most.set(None))
        fingerprint: Fingerprint = node("setup::fingerprint")
        stack.callback(discard_decoded, fingerprint.disk, fingerprint.stats.values())
        say = logger.info if run.group.is_rank_zero else logger.debug

        traits, odd = trait_table(fingerprint.stats), outliers(fingerprint.stats)
        say("%s", _aligned("Sizes and spacings (mm, or pixels), and intensities:", traits))
        unlike = listing("Unlike the other cases:", (f"{name}: {'; '.join(odd[name])}" for name in odd))
        say("%s", unlike if odd else "No case is unlike the others.")
        task, split = node("setup::task"), node("setup::split")
        if classes := task.class_frequencies(fingerprint.cohort.cases, fingerprint.stats):
            say("%s", _aligned("Classes:", classes))
        run.group.on_rank_zero(lambda: announce_plan(task, split))
        _, items = node("setup::memory"), node("setup::items")
        gigabytes = sum(item.nbytes for item in items.train + items.validation) / GB
        say(f"The cache would hold {gigabytes:.3g} GB." if task.worth_caching else "This data needs no cache.")

        if folder:
            cases = gallery(_examples(task, fingerprint, odd, run.group), odd, compact=True)
            sections = [
                Section("Cases", [cases], "As training would see them."),
                Section("Classes", [table(classes)]),
                Section("Names in the labels", [table(fingerprint.cohort.info.structures)]),
                left_out_section({**fingerprint.cohort.left_out, **split.left_out}),
                Section("Sizes, spacings and intensities", [table(traits)]),
            ]
            count = counted(len(fingerprint.stats), "case")
            subtitle = f"{count}; at most {MOST_SHOWN} are shown, the unusual ones first"
            run.group.on_rank_zero(lambda: _write(folder, subtitle, sections))
            say("The labels are shown over their images in %s", folder / PAGE)
        say("Nothing stands in the way of training.")
        return {"cases": len(fingerprint.stats)}


def profile() -> dict[str, Any]:
    """Times a few steps and one validation, and says where the time goes and what would help."""
    with running() as node, ExitStack() as stack:
        run: RunContext = node("setup::run")
        stack.callback(run.lock.release)
        trainer, validator = build_trainer(node), node("validate::evaluator")
        for dataset in (trainer.loader.dataset, validator.loader.dataset):
            if isinstance(dataset, PersistentDataset) and dataset.is_cold:
                dataset.fill(run.group)
        step, started = profile_steps(trainer), time.perf_counter()
        validator.run()
        validation = time.perf_counter() - started if validator.loop.items else 0.0
        if run.group.is_rank_zero:
            logger.info(listing(_heading(step, trainer), _parts(step)))
            logger.info(_length(step, validation, trainer.limits))
            advice = _advice(step, validation, trainer, run.settings, node("setup::memory").recompute)
            logger.info(listing("What would help:", advice))
        return {**asdict(step), "validation": validation}


def _examples(task: Task, fingerprint: Fingerprint, odd: Mapping[str, Any], group: Group) -> list[Example]:
    cohort, preprocess = fingerprint.cohort, Preprocess(task, fingerprint.disk)
    usual = spread([case.name for case in cohort.cases if case.name not in odd], max(1, MOST_SHOWN - len(odd)))

    def example(case: Case) -> Example:
        items = task.items([case], fingerprint.stats, training=False)
        item = items[len(items) // 2]  # the middle slice, where a case has several
        return Example(case.name, ", ".join(case.classes), task.show_case(item, preprocess(item)))

    return divide(example, cohort.named([*odd, *usual][:MOST_SHOWN]), group, "Drawing")


def _aligned(heading: str, rows: Sequence[Mapping[str, Any]]) -> str:
    cells = [*map(list, rows[:1]), *([shown(value) for value in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return listing(heading, ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells))


def _write(folder: Path, subtitle: str, sections: Sequence[Section]) -> None:
    with Outputs(folder, "check").writing() as stage:
        write_page(stage / PAGE, "Labels over their images", subtitle, sections)


def _heading(step: StepProfile, trainer: SupervisedTrainer) -> str:
    rate = trainer.loader.layout.batch_size / step.whole
    return (
        f"A step takes {step.whole * 1e3:.1f} ms ({rate:.1f} samples/s) in {trainer.precision}, loading with "
        f"{trainer.loader}. A process reads {step.batch_bytes / 1e6:.3g} MB for it, and the gradients are "
        f"{step.gradient_bytes / 1e6:.3g} MB. Its parts, timed one by one:"
    )


def _length(step: StepProfile, validation: float, limits: Limits) -> str:
    epoch = limits.steps_per_epoch * step.whole + validation
    seconds = min(epoch * (limits.epochs or math.inf), 60 * (limits.max_minutes or math.inf))
    steps = counted(round(seconds / epoch * limits.steps_per_epoch), "step")
    return (
        f"The run will take about {tqdm.format_interval(max(1, seconds))} for {steps}; "
        f"each epoch's validation takes {validation:.1f} s of that."
    )


def _advice(
    step: StepProfile, validation: float, trainer: SupervisedTrainer, settings: Settings, recomputes: bool
) -> Iterator[str]:
    total = sum(step.parts.values())
    if step.parts["read"] > HIGH_WAIT * total:
        yield f"Reading holds the step up. {remedy(trainer.loader)}"
    if step.parts["augment"] > NOTABLE_SHARE * total and settings.augmentation != 0:
        yield "--augmentation 0.5 changes half as many samples, which may cost accuracy."
    if trainer.precision != (best := Precision.of(trainer.group, amp=True)):
        yield f"--amp true: this device has {best} natively."
    if recomputes:
        yield "--recompute false saves a second forward pass, if the memory allows."
    if step.exchange > NOTABLE_SHARE * step.whole:
        yield "A larger --batch_size: the processes then meet less often for each sample."
    if validation > NOTABLE_SHARE * trainer.limits.steps_per_epoch * step.whole:
        yield "A larger --steps_per_epoch, with fewer epochs, validates less often."
    more = "more GPUs (--gpu_ids)" if trainer.group.device.type == "cuda" else "a GPU"
    network = (step.parts["forward"] + step.parts["backward"]) / total
    yield f"The network takes {network:.0%}: {more} would speed that up; --max_minutes fits the run to your time."


def _parts(profile: StepProfile) -> list[str]:
    total = sum(profile.parts.values())
    lines = [f"{name:<10}{seconds * 1e3:9.1f} ms {seconds / total:5.0%}" for name, seconds in profile.parts.items()]
    within = "within forward and backward" if profile.exchange else "one process has none"
    return [*lines, f"{'exchange':<10}{profile.exchange * 1e3:9.1f} ms       ({within})"]
