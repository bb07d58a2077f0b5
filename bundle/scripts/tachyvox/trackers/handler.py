"""Sends a run's settings, plan and history to the trackers that the user chose."""

import json
import re
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ignite.engine import Events

from tachyvox.engine.trainer import SupervisedTrainer
from tachyvox.errors import Interrupted, UserError
from tachyvox.formats.documents import read_json
from tachyvox.plan import Plan, require_format
from tachyvox.records import to_plain
from tachyvox.settings import Settings, settings_of
from tachyvox.system.atomic import write_json
from tachyvox.system.signals import stop_requested
from tachyvox.trackers.relay import Relay
from tachyvox.trackers.services import Ending, require_installed

ID_FILE = "tracking.json"
FORMAT_VERSION = 1
LAST_WAIT_SECONDS = 30.0
HURRIED_WAIT_SECONDS = 3.0


class Trackers:
    """The handler that sends each epoch's scores to the chosen trackers, from rank zero."""

    def __init__(self, settings: Settings, plan: Plan) -> None:
        self._names = list(dict.fromkeys(settings.trackers or ()))
        self._folder = settings.output
        values = {entry.name: to_plain(getattr(settings, entry.name)) for entry in settings_of("training")}
        self._parameters = dict(_flattened({"settings": values, "plan": plan.to_plain()}))
        self._relays: list[Relay] = []
        self._epochs_sent = 0

    def attach(self, trainer: SupervisedTrainer) -> None:
        """Hooks into the trainer. Call it after the checkpointer's, so no tracker holds an epoch that a kill undoes."""
        for name in self._names:
            trainer.group.on_rank_zero(lambda: require_installed(name))  # noqa: B023 (called at once)
        if self._names and trainer.group.is_rank_zero:
            trainer.add_event_handler(Events.STARTED, self._open)
            trainer.add_event_handler(Events.EPOCH_COMPLETED, self._send_new_epochs)
            # No event would reach us after a failure: the checkpointer's handler raises it.
            trainer.run = self._closing()(trainer.run)  # type: ignore[method-assign]

    def _open(self, trainer: SupervisedTrainer) -> None:
        id = _run_id(self._folder / ID_FILE, continues=trainer.progress.steps > 0)
        self._relays = [Relay(name) for name in self._names]
        self._send(id=id, folder=str(self._folder), parameters=self._parameters)
        self._send_new_epochs(trainer)

    def _send_new_epochs(self, trainer: SupervisedTrainer) -> None:
        for row in trainer.progress.history[self._epochs_sent :]:
            metrics = {_plain_name(name): value for name, value in row.items() if value is not None}
            self._send(epoch=metrics.pop("epoch"), metrics=metrics)
            self._epochs_sent += 1

    def _send(self, **message: Any) -> None:
        for relay in self._relays:
            relay.send(**message)

    @contextmanager
    def _closing(self) -> Iterator[None]:
        ending: Ending = "FAILED"
        try:
            yield
            ending = "FINISHED"
        except (Interrupted, KeyboardInterrupt):
            ending = "KILLED"
            raise
        finally:
            self._close(ending)

    def _close(self, ending: Ending) -> None:
        self._send(ending=ending)
        started = time.monotonic()
        try:
            while any(relay.busy for relay in self._relays):
                hurried = ending != "FINISHED" or stop_requested.is_set()
                if time.monotonic() - started > (HURRIED_WAIT_SECONDS if hurried else LAST_WAIT_SECONDS):
                    break
                time.sleep(0.05)
        finally:
            for relay in self._relays:
                relay.abandon()


def _run_id(path: Path, continues: bool) -> str:
    """Returns the run's one id for all trackers, which is saved before any of them hears of it."""
    if not (continues and path.exists()):
        write_json(path, {"format_version": FORMAT_VERSION, "id": uuid.uuid4().hex[:12]})
    content = read_json(path)
    require_format(content, FORMAT_VERSION, str(path))
    if not isinstance(content.get("id"), str) or not content["id"].isalnum():
        raise UserError(f"{path} holds no valid id. Remove it to start a new tracked run.")
    return str(content["id"])


def _flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        name = prefix + _plain_name(key)
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{name}.")
        elif value is not None:
            yield name, json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value


def _plain_name(name: str) -> str:
    """Returns a name without the punctuation that MLflow refuses. Names of classes and columns come from the data."""
    return re.sub(r"[^\w -]", "_", str(name))
