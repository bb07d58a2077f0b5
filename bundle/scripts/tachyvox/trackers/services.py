"""Puts TensorBoard, MLflow and Weights & Biases behind one protocol.

Each asks its own store which epochs it already holds, so a kill at any moment neither loses nor doubles one.
"""

import os
import shutil
import time
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, Protocol

from tachyvox.errors import UserError
from tachyvox.system.atomic import atomic_path

PROJECT = "tachyvox"
IN_EVERY_EPOCH = "train_loss"

Ending = Literal["FINISHED", "KILLED", "FAILED"]  # MLflow's words


@dataclass(frozen=True)
class TrackedRun:
    """What a tracker is told of a run when it opens."""

    id: str
    folder: Path
    parameters: dict[str, Any]


class Service(Protocol):
    """One tracker's record of a run, which the constructor starts or continues."""

    packages: tuple[str, ...]
    last_epoch: int  # that the store held on opening

    def __init__(self, run: TrackedRun) -> None: ...

    def log(self, epoch: int, metrics: dict[str, float]) -> None:
        """Records an epoch's metrics."""

    def close(self, ending: Ending) -> None:
        """Ends the record, and says how the run ended if the tracker keeps that."""


class TensorBoard:
    """Writes event files below tensorboard/ in the run's folder."""

    packages: tuple[str, ...] = ("tensorboard",)

    def __init__(self, run: TrackedRun) -> None:
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        folder = run.folder / "tensorboard" / run.id
        folder.mkdir(parents=True, exist_ok=True)
        stored = EventAccumulator(str(folder)).Reload()
        epochs = stored.Scalars(IN_EVERY_EPOCH) if IN_EVERY_EPOCH in stored.Tags()["scalars"] else []
        self.last_epoch = max((event.step for event in epochs), default=0)
        self._writer = EventFileWriter(str(folder))
        self._write(self.last_epoch, hparams_pb(run.parameters))

    def log(self, epoch: int, metrics: dict[str, float]) -> None:
        self._write(epoch, {"value": [{"tag": name, "simple_value": value} for name, value in metrics.items()]})

    def close(self, ending: Ending) -> None:
        self._writer.close()

    def _write(self, epoch: int, summary: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._writer.add_event(Event(wall_time=time.time(), step=epoch, summary=summary))
        self._writer.flush()


class MLflow:
    """Logs to MLFLOW_TRACKING_URI, or else to mlflow.db in the run's folder."""

    packages: tuple[str, ...] = ("mlflow", "sqlalchemy", "alembic")

    def __init__(self, run: TrackedRun) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        from mlflow import MlflowClient
        from mlflow.entities import Param, RunTag

        self._client = MlflowClient(os.environ.get("MLFLOW_TRACKING_URI") or self._local_store(run.folder))
        stored = self._find_or_create(run)
        self._id, first = stored.info.run_id, stored.data.params
        self._client.update_run(self._id, "RUNNING")
        texts = {name: str(value) for name, value in run.parameters.items()}
        # A parameter can never change, so a later value, such as more epochs, becomes a tag.
        changed = [name for name in first.keys() & texts if first[name] != texts[name] or name in stored.data.tags]
        self._client.log_batch(
            self._id,
            params=[Param(name, text) for name, text in texts.items() if name not in first],
            tags=[RunTag(name, texts[name]) for name in changed],
            synchronous=True,
        )
        epochs = self._client.get_metric_history(self._id, IN_EVERY_EPOCH)
        self.last_epoch = max((metric.step for metric in epochs), default=0)

    def log(self, epoch: int, metrics: dict[str, float]) -> None:
        from mlflow.entities import Metric

        now_ms = int(time.time() * 1000)
        batch = [Metric(name, value, now_ms, epoch) for name, value in metrics.items()]
        self._client.log_batch(self._id, batch, synchronous=True)

    def close(self, ending: Ending) -> None:
        self._client.set_terminated(self._id, ending)

    @staticmethod
    def _local_store(folder: Path) -> str:
        from mlflow import MlflowClient

        os.chdir(folder)  # MLflow roots its artifacts in the working directory
        os.environ["MLFLOW_SQLALCHEMYSTORE_POOLCLASS"] = "NullPool"  # keeps no file open
        database = folder / "mlflow.db"
        if not database.exists():
            with atomic_path(database) as partial:  # making the tables takes seconds, and half of them are useless
                MlflowClient(f"sqlite:///{partial.name}").search_experiments()
        return f"sqlite:///{database.name}"

    def _find_or_create(self, run: TrackedRun) -> Any:
        """Returns MLflow's run, found by a tag: it chooses its own ids, and a kill could come before we saved one."""
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or PROJECT
        experiment = self._client.get_experiment_by_name(name)
        experiment_id = experiment.experiment_id if experiment else self._client.create_experiment(name)
        if found := self._client.search_runs([experiment_id], f"tags.tachyvox_id = '{run.id}'"):
            return found[0]
        return self._client.create_run(experiment_id, tags={"tachyvox_id": run.id}, run_name=run.folder.name)


class WeightsAndBiases:
    """Logs to Weights & Biases, online or offline, as the WANDB_* environment variables say."""

    packages: tuple[str, ...] = ("wandb",)

    def __init__(self, run: TrackedRun) -> None:
        own = run.folder / "wandb"
        defaults = {"PROJECT": PROJECT, "NAME": run.folder.name, "ERROR_REPORTING": "false", "DIR": run.folder}
        defaults |= {"CACHE_DIR": own / "cache", "DATA_DIR": own / "data"}
        for name, value in defaults.items():
            os.environ.setdefault(f"WANDB_{name}", str(value))
        import wandb

        # A git remote's address may hold a token, and the rest would describe this process, not the training.
        settings = wandb.Settings(
            disable_git=True, x_disable_meta=True, x_disable_stats=True, x_save_requirements=False, console="off"
        )
        if "@" in wandb.setup().settings.base_url:
            raise UserError("wandb would copy the login in its server's address to its logs; use WANDB_API_KEY")
        self._run = wandb.init(id=run.id, resume="allow", settings=settings)
        self._run.config.update(run.parameters, allow_val_change=True)
        self.last_epoch = 0 if self._run.offline else self._run.step - 1
        if self._run.offline:  # it cannot be appended to, so one folder with every epoch replaces the earlier ones
            current = Path(self._run.dir).parent
            for earlier in set(current.parent.glob(f"offline-run-*-{run.id}*")) - {current}:
                shutil.rmtree(earlier)

    def log(self, epoch: int, metrics: dict[str, float]) -> None:
        self._run.log(metrics, step=epoch, commit=True)

    def close(self, ending: Ending) -> None:
        import wandb

        self._run.finish(exit_code=int(ending != "FINISHED"))
        wandb.teardown()


SERVICES: dict[str, type[Service]] = {"tensorboard": TensorBoard, "mlflow": MLflow, "wandb": WeightsAndBiases}


def require_installed(name: str) -> None:
    """Refuses a tracker whose packages are missing, without importing them."""
    for package in SERVICES[name].packages:
        found = find_spec(package)
        if found is None or found.origin is None:  # no origin: only a folder of that name, as wandb leaves them
            raise UserError(f"trackers: {name} needs the package {package}. Run: pip install 'tachyvox[{name}]'")
