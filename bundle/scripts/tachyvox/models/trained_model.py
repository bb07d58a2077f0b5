"""A trained model or an ensemble, from its files. An ensemble's plan lists members with numbered weights."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tachyvox.bundle_files import BUNDLE_ROOT
from tachyvox.case import DatasetInfo
from tachyvox.draws import digest
from tachyvox.engine.precision import Ensemble
from tachyvox.errors import UserError
from tachyvox.formats.documents import read_yaml
from tachyvox.models.sources import ModelFiles, Weights, opened, require_plain_tensors
from tachyvox.models.trust import is_own, require_fit, require_harmless
from tachyvox.networks.build import build_network
from tachyvox.networks.losses import activate
from tachyvox.plan import Network, Plan, require_format
from tachyvox.quality.calibration import Calibration, read_calibrations, weights_digest
from tachyvox.runs.folder import RunFolder, load_tensors
from tachyvox.settings import INCLUDED_MODEL, Settings
from tachyvox.system.redaction import last_part
from tachyvox.tasks import TASKS, from_plan, task_class
from tachyvox.tasks.base import Task
from tachyvox.tasks.interface import Interface

logger = logging.getLogger(__name__)


ENSEMBLE_FORMAT_VERSION = 1
MAX_MEMBERS = 100


@dataclass(frozen=True, eq=False)
class TrainedModel:
    """A plan and its weights. For an ensemble, the first member's plan gives the settings that the user leaves out."""

    files: ModelFiles
    plan: Plan
    weights: Weights
    ensemble: tuple["TrainedModel", ...] = ()
    calibration: Calibration | None = None  # an ensemble's members each have their own

    @property
    def name(self) -> str:
        return self.files.name

    @property
    def folder(self) -> RunFolder:
        return self.files.folder

    @property
    def members(self) -> tuple["TrainedModel", ...]:
        return self.ensemble or (self,)

    @property
    def public_name(self) -> str:
        """The name for pages, which show no absolute path."""
        return ", ".join(last_part(member.name) for member in self.members)

    @cached_property
    def content_hash(self) -> str:
        """A hash of all that its predictions depend on."""
        if self.ensemble:
            return digest([member.content_hash for member in self.ensemble])
        tensors = (tensor.detach().reshape(-1).view(torch.uint8).numpy() for tensor in self.weights.values())
        return digest(self.plan.to_plain()["network"], self.plan.recipe, *tensors, *self.plan.tuned.values())

    @cached_property
    def task(self) -> Task:
        return self.tasks()[0]

    def tasks(self, settings: Settings | None = None, info: DatasetInfo | None = None) -> list[Task]:
        """Returns each member's task. The first leads: it averages, writes and scores."""
        settings = (settings or Settings()).inheriting(self.plan.defaults)
        first, *others = (task_class(one.plan.task)(one.plan, settings, info, one.calibration) for one in self.members)
        for member, task in zip(self.members[1:], others, strict=True):
            try:
                if task.plan.task != first.plan.task:
                    raise UserError(f"one is for {first.plan.task}, the other for {task.plan.task}.")
                first = first.joined(task)
            except UserError as error:
                names = f"{self.members[0].name} and {member.name}"
                raise UserError(f"model: {names} cannot form an ensemble: {error}") from error
        return [first, *others]

    @cached_property
    def interfaces(self) -> list[Interface]:
        """What each member's network takes and gives."""
        return [task.interface() for task in self.tasks()]

    def interface(self) -> Interface:
        """Returns what `network` takes and gives; the first member's, where each needs an input of its own."""
        first, count = self.interfaces[0], len(self.members)
        if not (self.ensemble and first.activation and take_one_input(self.interfaces)):
            return first
        steps = (f"The output is the mean of {count} networks' probabilities.", *first.postprocessing)
        return replace(first, output=replace(first.output, value_range=(0, 1)), activation=None, postprocessing=steps)

    def network(self, **changes: Any) -> nn.Module:
        """Returns the network without its weights. `changes` replace the plan's arguments."""
        if self.ensemble:
            return Averaging([member.network(**changes) for member in self.ensemble], self.interfaces)
        network = Network(self.plan.network.name, {**self.plan.network.arguments, **changes})
        return self.task.with_one_input(build_network(network, self.task.networks))

    def load_into(self, network: nn.Module, skipping: frozenset[str] = frozenset()) -> nn.Module:
        """Loads the weights into a network, but for those named, and returns it. Any that does not fit is refused."""
        require_fit(network, self.weights, self.name, skipping)
        own = network.state_dict()
        network.load_state_dict({**self.weights, **{name: own[name] for name in skipping}})
        return network

    def last_layer(self) -> frozenset[str]:
        """Returns the names of the weights whose shape follows the number of classes."""
        network = self.plan.network
        if not isinstance(network.arguments.get("out_channels"), int):
            raise UserError(f"The classes differ from the model's, and '{network.name}' has no out_channels to change.")
        shapes = self.network(out_channels=network.arguments["out_channels"] + 1).state_dict()
        return frozenset(name for name, tensor in self.weights.items() if shapes[name].shape != tensor.shape)


class Averaging(Ensemble):
    """An ensemble as one network, for use outside tachyvox. A Predictor calls the members one by one."""

    def __init__(self, networks: Sequence[nn.Module], interfaces: Sequence[Interface]) -> None:
        super().__init__(networks)
        self._activations, self._take_one_input = [one.activation for one in interfaces], take_one_input(interfaces)

    def forward(self, *inputs: Any, member: int | None = None) -> torch.Tensor:
        if member is not None:
            return self[member](*inputs)
        if not self._take_one_input:
            raise UserError("This ensemble's members each need another preprocessing: call one, with member=NUMBER.")
        outputs = zip((network(*inputs) for network in self), self._activations, strict=True)
        return torch.stack([activate(output, how) if how else output for output, how in outputs]).mean(0)


def models_at(location: str, checksum: str | None, trust: bool) -> list[TrainedModel]:
    """Returns the model at a path or URL, or the members of the ensemble there. None of its code is run."""
    path, folder = Path(location), RunFolder(Path(location))
    if path.parent == Path.cwd() and not folder.weights.exists():
        baselines = {name: plan for task in TASKS for name, plan in task_class(task).untrained_models.items()}
        if path.name in baselines:
            return [TrainedModel(ModelFiles(path.name, folder, folder.plan, folder.weights), baselines[path.name], {})]
    if path == Path.cwd() / INCLUDED_MODEL and not (folder.plan.exists() or folder.log.exists()):
        location = str(BUNDLE_ROOT)
    with opened(location, checksum) as files:
        if not trust:
            require_plain_tensors(files.weights)
        members = read_members(files.plan, files.weights)
        for plan, weights in members:
            from_plan(plan)  # which checks its recipe
            if not (trust or is_own(files.folder, plan)):
                require_harmless(files, plan, weights)
        if files.weights == files.folder.last_weights:  # the clean-up was chosen for the best ones
            members = [(replace(plan, tuned={}), weights) for plan, weights in members]
        # A calibration holds for its own weights alone, so not for a fold's last ones, or while a run is extended.
        known = read_calibrations(files.calibration) if files.calibration.is_file() else {}
        return [
            TrainedModel(files, plan, own, (), known.get(weights_digest(own)) if known else None)
            for plan, own in members
        ]


def ensemble_of(members: Sequence[TrainedModel], name: str) -> TrainedModel:
    """Returns the models as one, or refuses those whose predictions cannot be averaged."""
    first, weights = members[0], joined_weights([member.weights for member in members])
    files = replace(first.files, name=f"{name} (an ensemble of {len(members)})")
    ensemble = TrainedModel(files, first.plan, weights, tuple(members))
    ensemble.tasks()
    for member in members[1:]:
        ours, theirs = first.plan.defaults, member.plan.defaults
        if names := ", ".join(sorted(name for name in {*ours, *theirs} if ours.get(name) != theirs.get(name))):
            logger.warning("%s differs in %s from %s, whose values count.", member.name, names, first.name)
    return ensemble


def read_members(plan_file: Path, weights_file: Path) -> list[tuple[Plan, Weights]]:
    """Returns the plan and the weights of each model in these files: one, or an ensemble's members."""
    content, origin = read_yaml(plan_file), str(plan_file)
    if not (isinstance(content, dict) and "members" in content):
        return [(Plan.from_plain(content, origin), _read_weights(weights_file))]
    require_format(content, ENSEMBLE_FORMAT_VERSION, origin)
    if not (isinstance(content["members"], list) and 1 <= len(content["members"]) <= MAX_MEMBERS):
        raise UserError(f"{origin}: members must list from 1 to {MAX_MEMBERS} plans.")
    plans, weights = [Plan.from_plain(one, origin) for one in content["members"]], _read_weights(weights_file)
    members: dict[str, Weights] = {str(index): {} for index in range(len(plans))}
    for name, tensor in weights.items():
        index, _, own_name = name.partition(".")
        if index not in members:
            raise UserError(f"{weights_file} holds '{name}', which belongs to none of the plan's members.")
        members[index][own_name] = tensor
    return list(zip(plans, members.values(), strict=True))


def joined_plans(plans: Sequence[Plan]) -> dict[str, Any]:
    """Returns what plan.yaml holds for one model, or for an ensemble."""
    plain = [plan.to_plain() for plan in plans]
    return plain[0] if len(plain) == 1 else {"format_version": ENSEMBLE_FORMAT_VERSION, "members": plain}


def joined_weights(members: Sequence[Weights]) -> Weights:
    """Returns the state_dict of an `Ensemble`."""
    return {f"{index}.{name}": tensor for index, weights in enumerate(members) for name, tensor in weights.items()}


def _read_weights(path: Path) -> Weights:
    weights = load_tensors(path)
    if not (isinstance(weights, dict) and all(isinstance(name, str) and _is_plain(weights[name]) for name in weights)):
        raise UserError(f"{path} is not a plain state_dict.")
    return weights


def _is_plain(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_meta


def take_one_input(members: Sequence[Interface]) -> bool:
    """Returns whether all members take the same input, preprocessed alike."""
    return len({(member.input, member.preprocessing) for member in members}) == 1
