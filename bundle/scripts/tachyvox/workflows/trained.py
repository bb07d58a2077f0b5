"""The nodes that turn the setting `model` into a network and its predictor. Packed bundles name the first three."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from tachyvox.case import DatasetInfo
from tachyvox.engine.kernels import speed_up_convolutions
from tachyvox.engine.precision import to_channels_last
from tachyvox.errors import UserError
from tachyvox.models.predictor import Predictor
from tachyvox.models.sources import checked_checksum, expanded
from tachyvox.models.trained_model import TrainedModel, ensemble_of, models_at
from tachyvox.settings import Settings
from tachyvox.system.redaction import without_secrets

logger = logging.getLogger(__name__)


def open_models(locations: Sequence[str], checksum: str | None = None, trust: bool = False) -> TrainedModel:
    """Returns one model, or an ensemble of all that the paths and URLs hold."""
    singles = expanded(locations)
    checksum = checked_checksum(checksum, singles)
    members = [member for location in singles for member in models_at(location, checksum, trust)]
    name = ", ".join(map(without_secrets, locations))
    return members[0] if len(members) == 1 else ensemble_of(members, name)


def open_model(settings: Settings, bundle_root: str) -> TrainedModel | None:
    """Returns the model to apply: the user's, else the bundle's own. Existing predictions need none."""
    if not settings.model and settings.predictions is not None:
        return _given_model(settings)
    # Whoever runs a bundle's config runs its code, so its own plan is trusted.
    trained = _given_model(settings) or open_models([bundle_root], trust=True)
    if settings.subset and len(trained.members) > 1:
        raise UserError("subset needs one run as model: the members of an ensemble each have a split of their own.")
    return trained


def planned_network(trained: TrainedModel | None, **changes: Any) -> nn.Module:
    """Returns the model's network without its weights. Further arguments replace the plan's."""
    return nn.Identity() if trained is None else trained.network(**changes)


def model_to_fine_tune(settings: Settings) -> TrainedModel | None:
    """Returns the one model that training is to start from, if any."""
    trained = _given_model(settings)
    if trained and len(trained.members) > 1:
        raise UserError(f"model: fine-tuning starts from one model, not from {trained.name}. Give one run or fold.")
    return trained


def _given_model(settings: Settings) -> TrainedModel | None:
    if not settings.model and settings.checksum:
        raise UserError("checksum applies to the zip that is given as model, but model is not set.")
    return open_models(settings.model, settings.checksum, settings.trust) if settings.model else None


def with_weights(network: nn.Module, trained: TrainedModel | None, device: torch.device) -> nn.Module:
    """Returns the network with the model's weights, on the device."""
    if device.type == "cpu":
        speed_up_convolutions(network)
    return network if trained is None else to_channels_last(trained.load_into(network).to(device))


def make_predictor(trained: TrainedModel | None, settings: Settings) -> Predictor | None:
    """Returns the steps around the network, as the settings shape them. Existing predictions need none."""
    if trained is None or settings.predictions:
        return None
    settings.require_task(trained.plan.task)
    predictor = Predictor(trained.tasks(settings))
    predictor.task.require_fitting(DatasetInfo())
    if settings.mirror and not any(task.mirrored_axes for task in predictor.tasks):
        logger.warning("mirror has no effect: training mirrored no axis, since the labels or classes may have sides.")
    return predictor


def planned_inferer(predictor: Predictor | None) -> Any:
    """Returns what feeds a scan to the network; for an ensemble, a list with each member's."""
    inferers = [task.inferer() for task in predictor.tasks] if predictor else [None]
    return inferers if len(inferers) > 1 else inferers[0]
