"""Muon (Jordan et al. 2024): momentum whose matrix is made orthogonal, so that every direction learns at one rate.

torch's own takes only 2-D weights, and cannot skip a bad step without a host read.
"""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.9
PERIOD = 2  # The momentum takes in every gradient, but changes slowly, so the costly update is made less often.
NEWTON_SCHULZ, ITERATIONS = (3.4445, -4.7750, 2.0315), 4  # a quintic that takes each singular value towards 1
UPDATE_RMS = 0.2  # about that of AdamW's updates, so that learning rates compare (Liu et al. 2025)


class Muon(torch.optim.Optimizer):
    """For convolutions' weights. As in torch's fused optimisers, `grad_scale` divides and `found_inf` skips."""

    grad_scale: Tensor
    found_inf: Tensor

    def __init__(self, groups: list[dict[str, Any]], lr: float, weight_decay: float, dtype: torch.dtype) -> None:
        """Matrices are multiplied in `dtype`."""
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay, "steps": 0})
        self.dtype = dtype
        for group in self.param_groups:
            for weight in group["params"]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        good = 1 - self.found_inf
        share = torch.where(good > 0, 1 / self.grad_scale, 0)
        for group in self.param_groups:
            for weight in group["params"]:
                gradient = weight.grad.nan_to_num_(0, 0, 0).mul_(share)
                self.state[weight]["momentum"].lerp_(gradient, (1 - MOMENTUM) * good)
            if group["steps"] % PERIOD == 0:
                for weights in _batches(group["params"]):
                    self._update(weights, group["lr"] * good, group["weight_decay"])
            group["steps"] += 1

    def _update(self, weights: list[Tensor], rate: Tensor, decay: float) -> None:
        updates = orthogonalised(torch.stack([self._direction(weight) for weight in weights]))
        for weight, update in zip(weights, updates):
            values = _channels_last(weight).mul_(1 - rate * decay)
            values.addcmul_(update.reshape(values.shape), rate, value=-UPDATE_RMS * math.sqrt(max(update.shape)))

    def _direction(self, weight: Tensor) -> Tensor:
        """Nesterov's, as a matrix of length 1 with a row for each output channel."""
        assert weight.grad is not None
        direction = _channels_last(weight.grad.lerp_(self.state[weight]["momentum"], MOMENTUM)).flatten(1)
        return direction.div_(direction.norm().clamp(min=1e-12)).to(self.dtype)


def orthogonalised(matrices: Tensor) -> Tensor:
    """[N, rows, columns], each of length 1 or less, with all but their least singular values brought to about 1."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    wide = matrices.mT if is_tall else matrices
    add_product: Any = torch.baddbmm
    if len(matrices) == 1:  # On a CPU this is a quarter faster.
        wide, add_product = wide[0], torch.addmm
    a, b, c = NEWTON_SCHULZ
    for _ in range(ITERATIONS):
        gram = wide @ wide.mT
        wide = add_product(wide, add_product(gram, gram, gram, beta=b, alpha=c), wide, beta=a)
    return (wide.mT if is_tall else wide).reshape(matrices.shape)


def _batches(weights: list[Tensor]) -> list[list[Tensor]]:
    """A GPU takes all those of one shape at once. On a CPU, one at a time stays in the cache."""
    batches = defaultdict(list)
    for number, weight in enumerate(weights):
        batches[number if weight.is_cpu else weight.shape].append(weight)
    return list(batches.values())


def _channels_last(weight: Tensor) -> Tensor:
    """The order in which the fast engine holds it in memory."""
    return weight.permute(0, 2, 3, 1)
