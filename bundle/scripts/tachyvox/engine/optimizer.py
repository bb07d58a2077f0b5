"""The default optimizer, and any optimizer's state as plain tensors."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from tachyvox.distributed import Group
from tachyvox.engine.parallel import for_rank_zero, laid_out_like, whole

MOMENTUM = 0.9
POLYNOMIAL, NEWTON_SCHULZ_STEPS = (3.4445, -4.775, 2.0315), 5
ADAMW_STEP_SIZE = 0.2  # the root mean square of AdamW's update, as a share of its rate
LEAST_NORM = 1e-5  # like AdamW's eps: a gradient that is only rounding noise must not become a full step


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


class Muon(AdamW):
    """Moves the weights of groups marked `orthogonal` along their momentum, made orthogonal; the others as AdamW does.

    A convolution's gradient is dominated by a few directions. Giving all the same length learns more in a step.
    The method is Jordan et al.'s (2024). Steps are scaled to the size of AdamW's, so that both share one rate.
    """

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        weights = [(one, group) for group in self.param_groups if group.get("orthogonal") for one in group["params"]]
        overflowed = weights and bool(getattr(self, "found_inf", False))  # fp16's scaler leaves the skipping to us
        for weight, group in weights:
            if weight.grad is not None and not overflowed:
                self._move(weight, group["lr"], group["weight_decay"])
            weight.grad = None
        super().step()

    def _move(self, weight: Any, rate: float, decay: float) -> None:
        if not (state := self.state[weight]):
            state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))  # AdamW loads no state without a step
        momentum = state["momentum"].lerp_(weight.grad, 1 - MOMENTUM)
        direction = whole(weight.grad.lerp_(momentum, MOMENTUM)).movedim(1, -1)
        rows = direction.reshape(len(weight), -1)
        update = _orthogonal(rows).view(direction.shape).movedim(-1, 1)
        update = laid_out_like(weight, update) if isinstance(weight, DTensor) else update
        weight.mul_(1 - rate * decay).add_(update, alpha=-rate * ADAMW_STEP_SIZE * max(rows.shape) ** 0.5)


def parameter_groups(network: nn.Module, orthogonal: bool) -> list[dict[str, Any]]:
    """Marks the inner convolutions for Muon, if `orthogonal`. Any other optimizer takes these groups too."""
    weights = list(network.parameters())
    inner = [one for one in weights if one.ndim > 2][:-1] if orthogonal else []  # the last gives the classes
    others = [one for one in weights if not any(one is other for other in inner)]
    return [{"params": others}, *([{"params": inner, "orthogonal": True}] if inner else [])]


def _orthogonal(matrix: torch.Tensor) -> torch.Tensor:
    """Brings the singular values near 1 by Newton–Schulz steps, which need only the smaller Gram matrix."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonal(matrix.T).T.contiguous()
    gram = matrix @ matrix.T
    energy = gram.trace() + LEAST_NORM**2
    gram, result = gram / energy, energy.rsqrt()
    for step in range(NEWTON_SCHULZ_STEPS, 0, -1):
        factor = torch.addmm(gram, gram, gram, beta=POLYNOMIAL[1], alpha=POLYNOMIAL[2])
        factor.diagonal().add_(POLYNOMIAL[0])
        result = factor @ result if result.ndim else factor * result
        gram = factor @ gram @ factor if step > 1 else gram
    return result @ matrix


def plain_state(optimizer: torch.optim.Optimizer, group: Group) -> dict[int, dict[str, Any]]:
    """Returns the state by the parameters' order, whatever the number of processes. All must call this."""
    return {
        index: {name: for_rank_zero(value, group) if torch.is_tensor(value) else value for name, value in state.items()}
        for index, state in optimizer.state_dict()["state"].items()
    }


def load_plain_state(optimizer: torch.optim.Optimizer, saved: dict[int, dict[str, Any]]) -> None:
    """Restores what `plain_state` gave, laid out and sharded as the parameters are now."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]

    def placed(value: Any, parameter: torch.Tensor) -> Any:
        fits = torch.is_tensor(value) and value.ndim and value.shape == parameter.shape
        return laid_out_like(parameter, value) if fits else value

    state = {index: {name: placed(own[name], parameters[index]) for name in own} for index, own in saved.items()}
    optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})
