"""Opens a trained model, or several as an ensemble. Only plans and weights are read, never a bundle's code."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tachyvox.bundle_files import BUNDLE_ROOT
from tachyvox.draws import digest
from tachyvox.engine.cpu_kernels import speed_up_convolutions
from tachyvox.engine.precision import to_channels_last
from tachyvox.errors import UserError
from tachyvox.models.contents import Weights, joined_weights, read_members
from tachyvox.models.sources import ModelFiles, checked_checksum, expanded, opened, require_plain_tensors
from tachyvox.models.trust import is_own, require_fit, require_harmless
from tachyvox.networks.build import build_network
from tachyvox.plan import Network, Plan
from tachyvox.runs.folder import RunFolder
from tachyvox.settings import INCLUDED_MODEL, Settings
from tachyvox.system.redaction import last_part, without_secrets
from tachyvox.tasks import TASKS, task_named
from tachyvox.tasks.standalone import Averaging

logger = logging.getLogger(__name__)


class TrainedModel:
    def __init__(self, source: ModelFiles, plan: Plan, weights: Weights) -> None:
        self.source, self.name, self.folder = source, source.name, source.folder
        self.plan, self.weights = plan, weights
        self.task = task_named(plan.task)(plan)
        self.members: list[TrainedModel] = [self]

    @cached_property
    def content_hash(self) -> str:
        tensors = (tensor.detach().reshape(-1).view(torch.uint8).numpy() for tensor in self.weights.values())
        return digest(self.plan.to_plain()["network"], self.plan.recipe, *tensors, *self.plan.tuned.values())

    @property
    def public_name(self) -> str:
        """For pages, which name no absolute path."""
        return ", ".join(last_part(member.name) for member in self.members)

    def network(self, **changes: Any) -> nn.Module:
        """Without its weights. `changes` replace the plan's arguments."""
        network = Network(self.plan.network.name, {**self.plan.network.arguments, **changes})
        return self.task.with_one_input(build_network(network, self.task.architectures))

    def load_into(self, network: nn.Module, skipping: frozenset[str] = frozenset()) -> nn.Module:
        require_fit(network, self.weights, self.name, skipping)
        own = network.state_dict()
        network.load_state_dict({**self.weights, **{name: own[name] for name in skipping}})
        return network

    def last_layer(self) -> frozenset[str]:
        """The weights whose shape follows the number of classes."""
        network = self.plan.network
        if not isinstance(network.arguments.get("out_channels"), int):
            raise UserError(f"The classes differ from the model's, and '{network.name}' has no out_channels to change.")
        shapes = self.network(out_channels=network.arguments["out_channels"] + 1).state_dict()
        return frozenset(name for name, tensor in self.weights.items() if shapes[name].shape != tensor.shape)


class TrainedEnsemble(TrainedModel):
    """Models whose predictions are averaged. The first one's plan gives the settings that the user leaves out."""

    def __init__(self, members: Sequence[TrainedModel], name: str) -> None:
        source = replace(members[0].source, name=f"{name} (an ensemble of {len(members)})")
        super().__init__(source, members[0].plan, joined_weights([member.weights for member in members]))
        self.members = list(members)
        for member in members[1:]:
            self._join(member)

    @cached_property
    def content_hash(self) -> str:
        return digest([member.content_hash for member in self.members])

    def network(self, **changes: Any) -> nn.Module:
        ensemble = Averaging([member.network(**changes) for member in self.members])
        ensemble.task = self.task
        return ensemble

    def _join(self, member: TrainedModel) -> None:
        first = self.members[0]
        try:
            if member.plan.task != first.plan.task:
                raise UserError(f"one is for {first.plan.task}, the other for {member.plan.task}.")
            self.task.join(member.task)
        except UserError as error:
            raise UserError(f"model: {first.name} and {member.name} cannot form an ensemble: {error}") from error
        ours, theirs = first.plan.defaults, member.plan.defaults
        if names := ", ".join(sorted(name for name in {*ours, *theirs} if ours.get(name) != theirs.get(name))):
            logger.warning("%s differs in %s from %s, whose values count.", member.name, names, first.name)


def open_models(locations: Sequence[str], checksum: str | None = None, trust: bool = False) -> TrainedModel:
    """One model, or an ensemble of all that the paths and URLs hold."""
    singles = expanded(locations)
    checksum = checked_checksum(checksum, singles)
    members = [member for location in singles for member in _models_at(location, checksum, trust)]
    name = ", ".join(map(without_secrets, locations))
    return members[0] if len(members) == 1 else TrainedEnsemble(members, name)


def _models_at(location: str, checksum: str | None, trust: bool) -> list[TrainedModel]:
    path, folder = Path(location), RunFolder(Path(location))
    baselines = {name: plan for task in TASKS.values() for name, plan in task.untrained_models.items()}
    if path.parent == Path.cwd() and path.name in baselines and not folder.weights.exists():
        return [TrainedModel(ModelFiles(path.name, folder, folder.plan, folder.weights), baselines[path.name], {})]
    if path == Path.cwd() / INCLUDED_MODEL and not (folder.plan.exists() or folder.log.exists()):
        location = str(BUNDLE_ROOT)
    with opened(location, checksum) as source:
        if not trust:
            require_plain_tensors(source.weights)
        members = read_members(source.plan, source.weights)
        for plan, weights in members:
            if not (trust or is_own(source.folder, plan)):
                require_harmless(source, plan, weights)
        if source.weights == source.folder.last_weights:  # the clean-up was chosen for the best ones
            members = [(replace(plan, tuned={}), weights) for plan, weights in members]
        return [TrainedModel(source, *member) for member in members]


def open_model(settings: Settings, bundle_root: str) -> TrainedModel | None:
    """Existing predictions need no model, so for them the bundle's own is not assumed."""
    if not settings.model and settings.predictions is not None:
        return _given_model(settings)
    # Whoever runs a bundle's config runs its code, so its own plan is trusted.
    trained = _given_model(settings) or open_models([bundle_root], trust=True)
    if settings.subset and len(trained.members) > 1:
        raise UserError("subset needs one run as model: the members of an ensemble each have a split of their own.")
    return trained


def model_to_fine_tune(settings: Settings) -> TrainedModel | None:
    trained = _given_model(settings)
    if trained and len(trained.members) > 1:
        raise UserError(f"model: fine-tuning starts from one model, not from {trained.name}. Give one run or fold.")
    return trained


def _given_model(settings: Settings) -> TrainedModel | None:
    if not settings.model and settings.checksum:
        raise UserError("checksum applies to the zip that is given as model, but model is not set.")
    return open_models(settings.model, settings.checksum, settings.trust) if settings.model else None


def planned_network(trained: TrainedModel | None, **changes: Any) -> nn.Module:
    return nn.Identity() if trained is None else trained.network(**changes)


def with_weights(network: nn.Module, trained: TrainedModel | None, device: torch.device) -> nn.Module:
    if device.type == "cpu":
        speed_up_convolutions(network)
    return network if trained is None else to_channels_last(trained.load_into(network).to(device))
