"""Decides whether a command starts a run, continues it or is refused, and keeps other commands out meanwhile."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from tachyvox.data.split import Split
from tachyvox.draws import digest
from tachyvox.engine.run_folder import RunFolder, RunRecord, read_plan
from tachyvox.errors import UserError, listing
from tachyvox.formats.documents import read_json
from tachyvox.plan import Plan
from tachyvox.settings import Settings
from tachyvox.workflows.config import Request
from tachyvox.workflows.provenance import without_secrets

LOCK_SECONDS = 5  # the processes of a run that was just killed need a moment to end
LIMITS = ("epochs", "max_minutes")


class Claim:
    """The system releases the lock when its process dies, however it dies."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = FileLock(folder / ".lock", timeout=LOCK_SECONDS)

    def take(self) -> None:
        if self._lock.is_locked:
            return
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout:
            raise UserError(
                f"Another run is using {self._folder} now. Wait for it, or choose another output_dir."
            ) from None
        except OSError as error:
            raise UserError(f"Cannot write to output_dir {self._folder}: {error.strerror}.") from error

    def release(self) -> None:
        if self._lock.is_locked:
            if [path.name for path in self._folder.iterdir()] == [".lock"]:  # a refused command leaves nothing
                with suppress(OSError):
                    (self._folder / ".lock").unlink()
                    self._folder.rmdir()
            self._lock.release()


def earlier_run(folder: RunFolder, given_plan: Path | None) -> RunRecord | None:
    """None if there is nothing to lose: the folder holds no run, or one that ended before it saved anything."""
    if folder.record.exists():
        record = folder.read_record()
        if folder.checkpoint.exists() or record.result:
            return record
        if not folder.weights.exists():
            return None
    ours = (folder.weights, folder.checkpoint, folder.history, folder.plan, folder.split, folder.log)
    if present := [str(path) for path in ours if path.exists() and path != given_plan]:
        raise UserError(listing("output_dir holds another run, which cannot be continued. Choose a new one:", present))
    return None


def require_same_command(folder: RunFolder, earlier: RunRecord, request: Request, fine_tuned_from: str | None) -> None:
    """What can be refused before a survey."""
    cache = request.settings.cache
    lines = [
        *_differences(earlier.settings, request.settings.given(free=False)),
        *_differences(without_secrets(earlier.overrides), without_secrets(request.overrides)),
    ]
    if earlier.fine_tuned_from != fine_tuned_from:
        lines.append("model: the run started from other weights")
    if cache != "auto" and (earlier.cache.mode == "smart") != (cache == "smart"):
        lines.append(f"cache: was {earlier.cache.mode}, is now {cache}")
    _refuse_if_any(folder, lines)


def require_same_work(
    folder: RunFolder, earlier: RunRecord, cases: Mapping[str, str], split: Split, plan: Plan
) -> None:
    stored = read_plan(folder.plan)
    lines = _case_differences(earlier.cases, cases)
    if not lines and read_json(folder.split) != split.to_json():
        lines.append("split: the cases fall on other sides than in split.json")
    if plan_fingerprint(stored) != earlier.plan:
        lines.append("plan.yaml was edited after the run began")
    _refuse_if_any(folder, lines + _plan_differences(stored, plan))


def with_schedule(plan: Plan, settings: Settings) -> Plan:
    """A length that the user gives replaces the plan's, in both its measures."""
    given = settings.given()
    changes: dict[str, Any] = {
        name: given[name] for name in ("batch_size", "steps_per_epoch", "learning_rate") if name in given
    }
    if given.keys() & set(LIMITS):
        changes.update({name: given.get(name) for name in LIMITS})
    return replace(plan, training=replace(plan.training, **changes))


def plan_fingerprint(plan: Plan) -> str:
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
