"""Opens a trained model: a run folder, or a bundle. Only its plan and its weights are read, never its code."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tachyvox.draws import digest
from tachyvox.engine.precision import to_channels_last
from tachyvox.engine.run_folder import RunFolder, load_tensors, read_plan
from tachyvox.errors import UserError, listing
from tachyvox.networks.build import build_network
from tachyvox.plan import Network
from tachyvox.settings import Settings
from tachyvox.tasks import TASKS, task_named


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


def open_model(settings: Settings, bundle_root: str) -> TrainedModel | None:
    """Existing predictions need no model, so for them the bundle's own is not assumed."""
    if not settings.model and settings.predictions is not None:
        return None
    return TrainedModel(Path(settings.model[0] if settings.model else bundle_root).expanduser().absolute())


def model_to_fine_tune(settings: Settings) -> TrainedModel | None:
    return TrainedModel(Path(settings.model[0])) if settings.model else None


def planned_network(trained: TrainedModel | None, **changes: Any) -> nn.Module:
    if trained is None:
        return nn.Identity()
    network = trained.plan.network
    return build_network(Network(network.name, {**network.arguments, **changes}), trained.task.architectures)


def with_weights(network: nn.Module, trained: TrainedModel | None, device: torch.device) -> nn.Module:
    return network if trained is None else to_channels_last(trained.load_into(network).to(device))
