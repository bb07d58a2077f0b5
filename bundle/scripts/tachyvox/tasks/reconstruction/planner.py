"""Sizes a reconstruction network, and its training, for the kind of device."""

from tachyvox.errors import UserError, suggestion
from tachyvox.plan import Network, Plan
from tachyvox.planning.planner_input import PlannerInput
from tachyvox.settings import RECONSTRUCTION

PUBLISHED = "_published"
PASSES_OVER_DATA = 50
STEPS = {"cpu": (1000, 6000), "small gpu": (5000, 200_000), "gpu": (5000, 500_000), "large gpu": (5000, 2_000_000)}
SMALL_IMAGE_PIXELS = 160


def make_plan(given: PlannerInput) -> Plan:
    """Returns a reconstruction's plan: its network and schedule."""
    network, learning_rate = _design(given)
    network = given.base.network if given.base else network
    train, validation = (sum(one.header.slices for one in part.values()) for part in (given.train, given.validation))
    steps = PASSES_OVER_DATA * train
    training = given.training(1, steps, STEPS[given.device], validation / 2, learning_rate, weight_decay=0.0)
    return Plan(RECONSTRUCTION, network, training, defaults={"accelerations": [4], "mask_type": "random"})


def _design(given: PlannerInput) -> tuple[Network, float]:
    """Returns the network and its rate. A CPU's U-Nets pool once more for larger images, whose aliases lie wider."""
    wider = int(max(min(stats.header.crop) for stats in given.train.values()) > SMALL_IMAGE_PIXELS)
    published = {"varnet": (_varnet(12, 18, 4, 8, 4), 3e-4), "unet": (_unet(32, 4), 1e-3)}
    sized = {
        "cpu": {"varnet": (_varnet(6, 8, 1 + wider, 2, 0), 4e-3), "unet": (_unet(16, 2 + wider), 3e-3)},
        "small gpu": {**published, "varnet": (_varnet(8, 12, 3, 4, 3), 1e-3)},
    }.get(given.device, published)
    smooth = {name: (Network(name, {**one.arguments, "smooth": True}), rate) for name, (one, rate) in sized.items()}
    choices = {**smooth, **{name + PUBLISHED: design for name, design in published.items()}}
    name = given.settings.architecture or "varnet"
    if name == "zero_filled":
        raise UserError("Zero-filling needs no training: give --model zero_filled to predict or evaluate.")
    if name not in choices:
        raise UserError(f"There is no architecture '{name}' for reconstruction. {suggestion(name, choices)}")
    return choices[name]


def _varnet(*sizes: int) -> Network:
    names = ("cascades", "filters", "poolings", "sensitivity_filters", "sensitivity_poolings")
    return Network("varnet", dict(zip(names, sizes, strict=True)))


def _unet(filters: int, poolings: int) -> Network:
    return Network("unet", {"filters": filters, "poolings": poolings})
