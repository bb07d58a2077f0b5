"""The rules by which a command starts a run, continues it, or is refused."""

import logging
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tachyvox.case import Cohort
from tachyvox.data.split import Split, folds_in, read_split, split_file
from tachyvox.draws import digest
from tachyvox.errors import UserError, listing
from tachyvox.formats.documents import read_json
from tachyvox.formats.tables import read_rows, write_rows
from tachyvox.layouts.columns import SETS
from tachyvox.outputs import Outputs
from tachyvox.plan import Plan
from tachyvox.records import convert
from tachyvox.report.page import is_our_page
from tachyvox.runs.folder import Checkpoint, RunFolder, RunRecord, read_plan
from tachyvox.runs.overrides import comparable
from tachyvox.settings import Settings
from tachyvox.system.logs import log_levels
from tachyvox.system.redaction import without_secrets

logger = logging.getLogger(__name__)


GIVEN_PLAN = "plan.given.yaml"  # the user's own file, if it lay where the run's plan goes
LIMITS = ("epochs", "max_minutes")


def earlier_run(folder: RunFolder, given_plan: Path | None) -> RunRecord | None:
    """Returns the record of the run to continue; None if there is nothing to lose. Refuses to overwrite any other."""
    if folder.record.exists():
        record = folder.read_record()
        if folder.checkpoint.exists() or record.result:
            return record
        if not folder.weights.exists():
            return None
    ours = [folder.weights, folder.checkpoint, folder.history, folder.plan, folder.split, folder.log]
    ours += [folder.calibration, *(folder.path / name for name in ("tracking.json", GIVEN_PLAN))]
    if present := [str(path) for path in ours if path.exists() and path != given_plan]:
        raise UserError(listing("output_dir holds another run, which cannot be continued. Choose a new one:", present))
    return None


def require_same_command(
    folder: RunFolder, earlier: RunRecord, settings: Settings, overrides: Mapping[str, Any], base_hash: str | None
) -> None:
    """Refuses other settings, overrides or starting weights than the run has."""
    lines = [
        *differences(earlier.settings, settings.given(free=False)),
        *differences(comparable(without_secrets(earlier.overrides)), comparable(without_secrets(overrides))),
    ]
    if earlier.fine_tuned_from != base_hash:
        lines.append("model: the run started from other weights")
    if settings.cache != "auto" and (earlier.cache.mode == "smart") != (settings.cache == "smart"):
        lines.append(f"cache: was {earlier.cache.mode}, is now {settings.cache}")
    refuse_changes(folder, lines)


def require_same_work(folder: RunFolder, earlier: RunRecord, cases: Mapping[str, str], plan: Plan) -> None:
    """Refuses to continue a run on other cases, or with another plan."""
    stored = read_plan(folder.plan)
    lines = _case_differences(earlier.cases, cases)
    if plan_hash(stored) != earlier.plan:
        lines.append("plan.yaml was edited after the run began")
    refuse_changes(folder, lines + _plan_differences(stored, plan))


def checkpoint_to_continue(folder: RunFolder, earlier: RunRecord | None) -> Checkpoint | None:
    """Returns the run's checkpoint. Refuses to write its report or its history.csv anew if someone has changed them."""
    outputs = Outputs(folder.path, "train")
    if earlier and not outputs.has_ledger and is_our_page(folder.report):
        outputs.adopt([folder.report.name])
    outputs.require_free([folder.report.name])
    if earlier is None:
        return None
    checkpoint = folder.read_checkpoint()
    if earlier.result and folder.history.exists():
        with TemporaryDirectory(prefix="tachyvox-") as name:
            write_rows(Path(name, folder.history.name), checkpoint.progress.history)
            if read_rows(folder.history) != read_rows(Path(name, folder.history.name)):
                raise UserError(f"{folder.history} was edited, and would be lost. Move it, and repeat the command.")
    logger.info("Continuing the run from step %d.", checkpoint.progress.steps)
    return checkpoint


def with_schedule(plan: Plan, settings: Settings) -> Plan:
    """Returns the plan with the user's schedule. A length that is given replaces both epochs and max_minutes."""
    given = settings.given()
    names: tuple[str, ...] = ("batch_size", "steps_per_epoch", "learning_rate")
    changes = {name: given[name] for name in names if name in given}
    if given.keys() & set(LIMITS):
        changes.update({name: given.get(name) for name in LIMITS})
    return replace(plan, training=replace(plan.training, **changes))


def plan_hash(plan: Plan) -> str:
    """Returns a hash of the part of a plan that must not change while its run continues."""
    return digest(_fixed_part(plan))


def _plan_differences(earlier: Plan, now: Plan) -> list[str]:
    """Lists the changes that are not allowed. Only the limits may change, and only upwards."""
    lines = list(differences(_fixed_part(earlier), _fixed_part(now)))
    for name in LIMITS:
        before, after = getattr(earlier.training, name), getattr(now.training, name)
        if before != after and (before is None or after is None or after < before):
            lines.append(f"{name}: was {before or 'unset'}, is now {after or 'unset'} (it can only be raised)")
    return lines


def _case_differences(earlier: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    return [
        f"the case {name} " + ("is new" if name not in earlier else "is gone" if name not in now else "has changed")
        for name in sorted(earlier.keys() | now.keys())
        if earlier.get(name) != now.get(name)
    ]


def differences(earlier: Mapping[str, Any], now: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """Yields a line for each entry that was changed, added or left out."""
    for key in sorted(earlier.keys() | now.keys()):
        before, after = earlier.get(key, "unset"), now.get(key, "unset")
        if isinstance(before, Mapping) and isinstance(after, Mapping):
            yield from differences(before, after, f"{prefix}{key}.")
        elif before != after:
            yield f"{prefix}{key}: was {str(before)[:120]}, is now {str(after)[:120]}"


def refuse_changes(folder: RunFolder, lines: list[str]) -> None:
    """Refuses to continue a run, if any change is listed."""
    if lines:
        heading = f"{folder.path} holds another run. To continue it, undo these; or choose a new output_dir:"
        raise UserError(listing(heading, lines))


def _fixed_part(plan: Plan) -> dict[str, Any]:
    plain = plan.to_plain()
    training = {name: value for name, value in plain["training"].items() if name not in LIMITS}
    del training["pretrained"]  # the network says as much
    if training["optimizer"] == "adamw":  # which a plan of format version 1 leaves out
        del training["optimizer"]
    return {"network": plain["network"], "recipe": plain["recipe"], **training}


def split_changes(stored: Split, left_out: Container[str], cohort: Cohort, settings: Settings) -> list[str]:
    """Returns what keeps a run from continuing with its own split, which stands whatever is now known of subjects."""
    known, names = {*stored.train, *stored.validation, *stored.test}, {case.name for case in cohort.cases}
    if gone := sorted({*stored.train, *stored.validation} - names):
        return [f"the case {name} is gone" for name in gone]
    if file := split_file(cohort, settings):
        strangers = [replace(case, subject=case.name) for case in cohort.cases]
        with log_levels({"tachyvox": logging.ERROR}):
            listed = read_split(file, strangers, settings.fold if folds_in(file) else 0)
        used = {*listed.train, *listed.validation}
        if not ({*stored.validation} <= {*listed.validation} and {*stored.train} <= used):
            return ["split: the cases fall on other sides than in split.json"]
    else:
        has_sets = any(case.columns.get("set") == "validation" for case in cohort.cases) and stored.validation
        used = {case.name for case in cohort.cases if not has_sets or case.columns.get("set") in SETS}
    sides = {*stored.train}, {*stored.validation, *stored.test}
    trained, scored = ({case.subject for case in cohort.cases if case.name in side} for side in sides)
    if parted := sorted(trained & scored):
        if settings.subject_pattern:
            return [f"subject_pattern: the run's split has {parted[0]} on both sides"]
        heading = "The run keeps its split, which has these subjects on both sides, so its validation flatters it:"
        logger.warning(listing(heading, parted))
    return [f"the case {name} is new" for name in sorted(used - known) if name not in left_out]


def stored_split(folder: RunFolder, earlier: RunRecord, cohort: Cohort, settings: Settings) -> Split:
    """Returns the run's own split, if the dataset still has its cases and no others."""
    split = convert(read_json(folder.split), Split, str(folder.split))
    if {*split.train, *split.validation} != earlier.cases.keys() or {*split.train} != earlier.images.keys():
        refuse_changes(folder, ["split.json was edited after the run began"])
    refuse_changes(folder, split_changes(split, earlier.left_out, cohort, settings))
    return replace(split, left_out=earlier.left_out)
