"""Opens a trained model: a run folder, or a bundle. Only its plan and its weights are read, never its code."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tachyvox.draws import digest
from tachyvox.engine.precision import to_channels_last
from tachyvox.engine.procedure import Ensemble
from tachyvox.engine.run_folder import RunFolder, load_tensors, read_plan
from tachyvox.errors import UserError, listing
from tachyvox.formats.documents import read_json
from tachyvox.networks.build import build_network
from tachyvox.plan import Network
from tachyvox.settings import Settings
from tachyvox.tasks import TASKS, task_named

logger = logging.getLogger(__name__)


class TrainedModel:
    def __init__(self, path: Path) -> None:
        """`path` is a run, a bundle, a weights file in either, or the name of a baseline that has no weights."""
        folder = path.parent if path.is_file() else path
        self.folder = RunFolder(
            folder.parent if folder.name == "models" and not (folder / "models").is_dir() else folder
        )
        self.weights_file = path if path.is_file() and path.suffix != ".yaml" else self.folder.weights
        baselines = {name: plan for task in TASKS.values() for name, plan in task.untrained_models.items()}
        is_baseline = path.name in baselines and not self.weights_file.exists()
        self.name = path.name if is_baseline else str(self.folder.path)
        self.plan = baselines[path.name] if is_baseline else read_plan(self._plan_file(path))
        self.task = task_named(self.plan.task)(self.plan)
        self.weights = {} if is_baseline else self._read_weights()
        self.members: list[TrainedModel] = [self]

    def _plan_file(self, path: Path) -> Path:
        if not path.exists():
            raise UserError(f"model: {path} does not exist. Give the output_dir of a training run, or a bundle.")
        plans = (self.folder.plan, self.folder.weights.with_name("plan.yaml"))  # a run's, a bundle's
        plan = next((plan for plan in plans if plan.is_file()), None)
        if plan is None or not self.weights_file.is_file():
            lacking = "models/model.pt" if plan else "plan.yaml"
            raise UserError(f"model: {path} holds no trained model: it has no {lacking}.")
        return plan

    def _read_weights(self) -> dict[str, torch.Tensor]:
        weights = load_tensors(self.weights_file)
        if not isinstance(weights, dict) or not all(isinstance(value, torch.Tensor) for value in weights.values()):
            raise UserError(f"{self.weights_file} is not a plain state_dict.")
        return weights

    @cached_property
    def fingerprint(self) -> str:
        tensors = (tensor.reshape(-1).view(torch.uint8).numpy() for tensor in self.weights.values())
        return digest(self.plan.to_plain()["network"], self.plan.recipe, *tensors)

    def network(self, **changes: Any) -> nn.Module:
        """Without its weights. `changes` replace the plan's arguments."""
        network = self.plan.network
        return build_network(Network(network.name, {**network.arguments, **changes}), self.task.architectures)

    def load_into(self, network: nn.Module, skipping: frozenset[str] = frozenset()) -> nn.Module:
        """Strictly: a weight that is missing, surplus or of another shape is an error."""
        own = network.state_dict()
        misfits = [
            name
            for name in sorted((own.keys() | self.weights.keys()) - skipping)
            if name not in own or name not in self.weights or own[name].shape != self.weights[name].shape
        ]
        if misfits:
            raise UserError(listing(f"{self.weights_file} does not fit the plan's network. These differ:", misfits[:5]))
        network.load_state_dict({**self.weights, **{name: own[name] for name in skipping}})
        return network

    def last_layer(self) -> frozenset[str]:
        """The weights whose shape follows the number of classes."""
        network = self.plan.network
        if not isinstance(network.arguments.get("out_channels"), int):
            raise UserError(f"The classes differ from the model's, and '{network.name}' has no out_channels to change.")
        wider = replace(network, arguments={**network.arguments, "out_channels": network.arguments["out_channels"] + 1})
        shapes = build_network(wider, self.task.architectures).state_dict()
        return frozenset(name for name, tensor in self.weights.items() if shapes[name].shape != tensor.shape)


class TrainedEnsemble(TrainedModel):
    """Models whose predictions are averaged. The first one's plan gives the settings that the user leaves out."""

    def __init__(self, members: Sequence[TrainedModel], name: str) -> None:
        first = members[0]
        self.members, self.name = list(members), f"{name} (an ensemble of {len(members)})"
        self.folder, self.plan, self.weights_file = first.folder, first.plan, first.weights_file
        self.task = type(first.task)(first.plan)
        for member in members[1:]:
            self._join(member)
        self.weights = {
            f"{index}.{name}": tensor for index, member in enumerate(members) for name, tensor in member.weights.items()
        }

    def _join(self, member: TrainedModel) -> None:
        first = self.members[0]
        try:
            if member.plan.task != first.plan.task:
                raise UserError(f"one is for {first.plan.task}, the other for {member.plan.task}.")
            self.task.join(member.task)
        except UserError as error:
            raise UserError(f"model: {first.name} and {member.name} cannot form an ensemble: {error}") from error
        ours, theirs = first.plan.defaults, member.plan.defaults
        if differing := sorted(name for name in ours.keys() | theirs.keys() if ours.get(name) != theirs.get(name)):
            logger.warning(
                "%s differs in %s from %s, whose values count.", member.name, ", ".join(differing), first.name
            )

    @cached_property
    def fingerprint(self) -> str:
        return digest([member.fingerprint for member in self.members])

    def network(self, **changes: Any) -> nn.Module:
        return Ensemble([member.network(**changes) for member in self.members])


def open_models(locations: Sequence[str]) -> TrainedModel:
    """One model, or an ensemble of all that the locations hold."""
    paths = [Path(location).expanduser().absolute() for location in locations]
    members = [TrainedModel(run) for path in paths for run in _runs_in(path)]
    return members[0] if len(members) == 1 else TrainedEnsemble(members, ", ".join(map(str, paths)))


def _runs_in(path: Path) -> list[Path]:
    """A cross-validation's folds, else the path itself."""
    index = path / "crossval.json"
    if not index.is_file():
        return [path]
    content = read_json(index)
    names = content.get("folds") if isinstance(content, dict) else None
    if not (isinstance(names, list) and names and all(isinstance(name, str) for name in names)):
        raise UserError(f"{index} lists no folds.")
    runs = [RunFolder(path / name) for name in names]
    if unfinished := [run.path.name for run in runs if not (run.record.is_file() and run.read_record().result)]:
        heading = f"model: these folds of {path} are not finished; repeat the crossval command to continue them:"
        raise UserError(listing(heading, unfinished))
    return [run.path for run in runs]


def open_model(settings: Settings, bundle_root: str) -> TrainedModel | None:
    """Existing predictions need no model, so for them the bundle's own is not assumed."""
    if not settings.model and settings.predictions is not None:
        return None
    trained = open_models(settings.model or [bundle_root])
    if settings.subset and len(trained.members) > 1:
        raise UserError("subset needs one run as model: the members of an ensemble each have a split of their own.")
    return trained


def model_to_fine_tune(settings: Settings) -> TrainedModel | None:
    trained = open_models(settings.model) if settings.model else None
    if trained and len(trained.members) > 1:
        raise UserError(f"model: fine-tuning starts from one model, not from {trained.name}. Give one run or fold.")
    return trained


def planned_network(trained: TrainedModel | None, **changes: Any) -> nn.Module:
    return nn.Identity() if trained is None else trained.network(**changes)


def with_weights(network: nn.Module, trained: TrainedModel | None, device: torch.device) -> nn.Module:
    return network if trained is None else to_channels_last(trained.load_into(network).to(device))
