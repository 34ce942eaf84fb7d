"""One optimiser step: the schedule, clipping, skipping bad steps and averaging weights, with no host read."""

from typing import Any

import torch
from torch import Tensor, nn

from segtrain.config import TrainConfig


def rate_factor(step: int, done: float, warmup_steps: int) -> float:
    """Linear warm-up by steps, then level until half the run is `done`, then linear to zero."""
    return min(1, (step + 1) / (warmup_steps + 1)) * min(1, 2 * (1 - done))


class Optimiser:
    def __init__(self, model: nn.Module, averaged: nn.Module, config: TrainConfig, dtype: torch.dtype) -> None:
        """`averaged` is a copy of `model`, which follows it."""
        self.model, self.averaged, self.config = model, averaged, config
        trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.weights, self.means = list(trained.values()), [averaged.get_parameter(name) for name in trained]
        groups = [
            {"params": chosen, "factor": config.backbone_lr_factor if in_body else 1.0}
            for in_body in (False, True)
            if (chosen := [weight for name, weight in trained.items() if name.startswith("backbone.body.") == in_body])
        ]
        self.rate = 0.0
        self.inner: Any
        if config.optimizer == "adamw":
            self.inner = torch.optim.AdamW(groups, config.lr, (0.9, 0.99), weight_decay=config.weight_decay, fused=True)
        else:
            self.inner = torch.optim.SGD(groups, config.lr, momentum=0.9, weight_decay=config.weight_decay, fused=True)
            for weight in self.weights:  # If its first step is skipped, fused SGD leaves these uninitialised.
                self.inner.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        self.scaler = torch.amp.GradScaler(self.weights[0].device.type, 2.0**10, enabled=dtype == torch.float16)
        live = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
        self.statistics = [
            values for layer in live for values in (layer.running_mean, layer.running_var) if values is not None
        ]
        self.good_statistics = torch.cat(self.statistics) if live else None

    def backward(self, loss: Tensor) -> None:
        # Times 1, or NaN if the loss is not finite: that spoils the gradient, which every rank then shares.
        self.scaler.scale(loss * (1 + 0 * loss.detach())).backward()

    def step(self, step: int, done: float) -> Tensor:
        """Apply the gradients. Returns their norm; if that is not finite, nothing has changed."""
        self.rate = self.config.lr * rate_factor(step, done, self.config.warmup_steps)
        for group in self.inner.param_groups:
            group["lr"] = self.rate * group["factor"]
        self.scaler.unscale_(self.inner)
        norm = nn.utils.get_total_norm(
            [weight.grad for weight in self.weights if weight.grad is not None], foreach=True
        )
        bad = ~norm.isfinite()
        # A fused optimiser divides by the one and skips on the other, on the device.
        self.inner.grad_scale, self.inner.found_inf = (norm / self.config.clip_norm).clamp(min=1), bad.float()
        self.inner.step()
        self.inner.zero_grad()
        self.scaler.update()
        with torch.no_grad():
            if self.good_statistics is not None:  # A bad forward pass has already changed live BatchNorm.
                self.good_statistics = torch.where(bad, self.good_statistics, torch.cat(self.statistics))
                torch._foreach_copy_(self.statistics, self.good_statistics.split([len(s) for s in self.statistics]))
            if self.config.average:
                torch._foreach_lerp_(self.means, self.weights, 1 - min(self.config.average, step / (step + 9)))  # type: ignore
        return norm

    @torch.no_grad()
    def refresh_averaged(self) -> None:
        """Bring over what is not averaged: BatchNorm's statistics, and without an average, the weights."""
        torch._foreach_copy_(list(self.averaged.buffers()), list(self.model.buffers()))
        if not self.config.average:
            torch._foreach_copy_(self.means, self.weights)  # type: ignore[arg-type]

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": self.inner.state_dict(), "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.inner.load_state_dict(state["optimizer"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
