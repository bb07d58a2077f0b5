"""The default optimizer, and any optimizer's state as plain tensors."""

from collections.abc import Iterable
from typing import Any

import torch

from tachyvox.distributed import Group
from tachyvox.engine.parallel import for_lead, laid_out_like


class AdamW(torch.optim.AdamW):
    """torch's, fused. With its eps of 1e-8, rounding noise in a gradient near zero would become a full step."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        weight_decay: float = 0.0,
        betas: tuple[float, float] = (0.9, 0.99),
        eps: float = 1e-5,
    ) -> None:
        super().__init__(params, float(lr), betas, float(eps), float(weight_decay), fused=True)


def plain_state(optimizer: torch.optim.Optimizer, group: Group) -> dict[int, dict[str, Any]]:
    """By the parameters' order, whatever the number of processes. Every process must call this."""
    return {
        index: {name: for_lead(value, group) if torch.is_tensor(value) else value for name, value in state.items()}
        for index, state in optimizer.state_dict()["state"].items()
    }


def load_plain_state(optimizer: torch.optim.Optimizer, saved: dict[int, dict[str, Any]]) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]

    def placed(value: Any, parameter: torch.Tensor) -> Any:
        fits = torch.is_tensor(value) and value.ndim and value.shape == parameter.shape
        return laid_out_like(parameter, value) if fits else value

    state = {
        index: {name: placed(value, parameters[index]) for name, value in entries.items()}
        for index, entries in saved.items()
    }
    optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})
