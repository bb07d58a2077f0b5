"""Decides whether a command starts a run, continues it or is refused, and keeps other commands out meanwhile."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tachyvox.case import Cohort
from tachyvox.data.split import Split
from tachyvox.draws import digest
from tachyvox.errors import UserError, listing
from tachyvox.formats.documents import read_json
from tachyvox.formats.tables import read_rows, write_rows
from tachyvox.plan import Plan
from tachyvox.records import convert
from tachyvox.runs.folder import Checkpoint, RunFolder, RunRecord, read_plan
from tachyvox.settings import Settings
from tachyvox.system.redaction import without_secrets
from tachyvox.workflows.config import Request
from tachyvox.workflows.overrides import as_changes
from tachyvox.workflows.splitting import split_changes

GIVEN_PLAN = "plan.given.yaml"  # the user's own file, if it lay where the run's plan goes
LIMITS = ("epochs", "max_minutes")


def earlier_run(folder: RunFolder, given_plan: Path | None) -> RunRecord | None:
    """None if there is nothing to lose: the folder holds no run, or one that ended before it saved anything."""
    if folder.record.exists():
        record = folder.read_record()
        if folder.checkpoint.exists() or record.result:
            return record
        if not folder.weights.exists():
            return None
    ours = (
        folder.weights,
        folder.checkpoint,
        folder.history,
        folder.plan,
        folder.split,
        folder.log,
        *(folder.path / name for name in ("tracking.json", GIVEN_PLAN)),
    )
    if present := [str(path) for path in ours if path.exists() and path != given_plan]:
        raise UserError(listing("output_dir holds another run, which cannot be continued. Choose a new one:", present))
    return None


def require_same_command(folder: RunFolder, earlier: RunRecord, request: Request, fine_tuned_from: str | None) -> None:
    """What can be refused before a survey."""
    cache = request.settings.cache
    lines = [
        *_differences(earlier.settings, request.settings.given(free=False)),
        *_differences(as_changes(without_secrets(earlier.overrides)), as_changes(without_secrets(request.overrides))),
    ]
    if earlier.fine_tuned_from != fine_tuned_from:
        lines.append("model: the run started from other weights")
    if cache != "auto" and (earlier.cache.mode == "smart") != (cache == "smart"):
        lines.append(f"cache: was {earlier.cache.mode}, is now {cache}")
    _refuse_if_any(folder, lines)


def stored_split(folder: RunFolder, earlier: RunRecord, cohort: Cohort, settings: Settings) -> Split:
    """Returns the run's own split, if the dataset still has its cases and no others."""
    split = convert(read_json(folder.split), Split, str(folder.split))
    if {*split.train, *split.validation} != earlier.cases.keys() or {*split.train} != {
        *(earlier.images or split.train)
    }:
        _refuse_if_any(folder, ["split.json was edited after the run began"])
    _refuse_if_any(folder, split_changes(split, earlier.left_out, cohort, settings))
    return split


def require_same_work(folder: RunFolder, earlier: RunRecord, cases: Mapping[str, str], plan: Plan) -> None:
    stored = read_plan(folder.plan)
    lines = _case_differences(earlier.cases, cases)
    if plan_hash(stored) != earlier.plan:
        lines.append("plan.yaml was edited after the run began")
    _refuse_if_any(folder, lines + _plan_differences(stored, plan))


def require_own_history(folder: RunFolder, checkpoint: Checkpoint) -> None:
    """Refuses to write a finished run's history.csv anew if someone has changed it."""
    with TemporaryDirectory(prefix="tachyvox-") as name:
        write_rows(Path(name, folder.history.name), checkpoint.progress.history)
        if folder.history.exists() and read_rows(folder.history) != read_rows(Path(name, folder.history.name)):
            raise UserError(f"{folder.history} was edited, and would be lost. Move it, and repeat the command.")


def with_schedule(plan: Plan, settings: Settings) -> Plan:
    """A length that the user gives replaces the plan's, in both its measures."""
    given = settings.given()
    changes: dict[str, Any] = {
        name: given[name] for name in ("batch_size", "steps_per_epoch", "learning_rate") if name in given
    }
    if given.keys() & set(LIMITS):
        changes.update({name: given.get(name) for name in LIMITS})
    return replace(plan, training=replace(plan.training, **changes))


def plan_hash(plan: Plan) -> str:
    return digest(_fixed_part(plan))


def _plan_differences(earlier: Plan, now: Plan) -> list[str]:
    """Only the limits may change, and only upwards."""
    lines = list(_differences(_fixed_part(earlier), _fixed_part(now)))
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


def _differences(earlier: Mapping[str, Any], now: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key in sorted(earlier.keys() | now.keys()):
        before, after = earlier.get(key, "unset"), now.get(key, "unset")
        if isinstance(before, Mapping) and isinstance(after, Mapping):
            yield from _differences(before, after, f"{prefix}{key}.")
        elif before != after:
            yield f"{prefix}{key}: was {str(before)[:120]}, is now {str(after)[:120]}"


def _refuse_if_any(folder: RunFolder, lines: list[str]) -> None:
    if lines:
        heading = f"{folder.path} holds another run. To continue it, undo these; or choose a new output_dir:"
        raise UserError(listing(heading, lines))


def _fixed_part(plan: Plan) -> dict[str, Any]:
    plain = plan.to_plain()
    training = {name: value for name, value in plain["training"].items() if name not in LIMITS}
    del training["pretrained"]  # the network says as much, and earlier plans have no such entry
    if training["optimizer"] == "adamw":  # likewise
        del training["optimizer"]
    return {"network": plain["network"], "recipe": plain["recipe"], **training}
