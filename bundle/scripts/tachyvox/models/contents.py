"""The formats of a model's two files. An ensemble's plan file lists its members, whose weights are numbered."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from tachyvox.errors import UserError
from tachyvox.formats.documents import read_yaml
from tachyvox.plan import Plan, require_format
from tachyvox.runs.folder import load_tensors

ENSEMBLE_FORMAT_VERSION = 1
MAX_MEMBERS = 100

Weights = dict[str, torch.Tensor]


def read_members(plan_file: Path, weights_file: Path) -> list[tuple[Plan, Weights]]:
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
    plain = [plan.to_plain() for plan in plans]
    return plain[0] if len(plain) == 1 else {"format_version": ENSEMBLE_FORMAT_VERSION, "members": plain}


def joined_weights(members: Sequence[Weights]) -> Weights:
    """The state_dict of an `Ensemble`."""
    return {f"{index}.{name}": tensor for index, weights in enumerate(members) for name, tensor in weights.items()}


def _read_weights(path: Path) -> Weights:
    weights = load_tensors(path)
    if not (isinstance(weights, dict) and all(isinstance(name, str) and _is_plain(weights[name]) for name in weights)):
        raise UserError(f"{path} is not a plain state_dict.")
    return weights


def _is_plain(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_meta
