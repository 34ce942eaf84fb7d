"""One optimiser step: the schedule, clipping, skipping bad steps and the weights' EMA, with no host read."""

from typing import Any

import torch
from torch import Tensor, nn

from segtrain.config.run_config import OptimiserConfig

ADAM_BETAS, SGD_MOMENTUM = (0.9, 0.99), 0.9
FIRST_LOSS_SCALE = 2.0**10  # for fp16
EMA_WARMUP = 9  # Early on, the decay is step / (step + this), so that the first weights are soon forgotten.


def rate_factor(step: int, done: float, warmup_steps: int) -> float:
    """Linear warm-up by steps, then level until half the run is `done`, then linear to zero."""
    return min(1, (step + 1) / (warmup_steps + 1)) * min(1, 2 * (1 - done))


class ModelEma:
    """An exponential moving average (EMA) of a model's trained weights, held in a copy of the model."""

    def __init__(self, model: nn.Module, averaged: nn.Module, decay: float) -> None:
        """With a `decay` of 0, `averaged` just follows the model."""
        self.model, self.averaged, self.decay = model, averaged, decay
        names = [name for name, weight in model.named_parameters() if weight.requires_grad]
        self._weights: list[Tensor] = [model.get_parameter(name) for name in names]
        self._means: list[Tensor] = [averaged.get_parameter(name) for name in names]

    @torch.no_grad()
    def update(self, step: int) -> None:
        if self.decay:
            torch._foreach_lerp_(self._means, self._weights, 1 - min(self.decay, step / (step + EMA_WARMUP)))

    @torch.no_grad()
    def refresh(self) -> None:
        """Bring over what is not averaged: BatchNorm's statistics, and without a decay, the weights."""
        torch._foreach_copy_(list(self.averaged.buffers()), list(self.model.buffers()))
        if not self.decay:
            torch._foreach_copy_(self._means, self._weights)


class Optimiser:
    def __init__(self, model: nn.Module, config: OptimiserConfig, dtype: torch.dtype) -> None:
        self.config, self.rate = config, 0.0
        trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.weights = list(trained.values())
        heads = [weight for name, weight in trained.items() if not name.startswith("backbone.body.")]
        body = [weight for name, weight in trained.items() if name.startswith("backbone.body.")]
        groups: list[dict[str, Any]] = [{"params": heads, "factor": 1.0}]
        if body:
            groups.append({"params": body, "factor": config.backbone_lr_factor})

        self.inner: Any
        if config.optimizer == "adamw":
            self.inner = torch.optim.AdamW(groups, config.lr, ADAM_BETAS, weight_decay=config.weight_decay, fused=True)
        else:
            self.inner = torch.optim.SGD(groups, config.lr, SGD_MOMENTUM, weight_decay=config.weight_decay, fused=True)
            for weight in self.weights:  # If its first step is skipped, fused SGD leaves these uninitialised.
                self.inner.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        self.scaler = torch.amp.GradScaler(
            self.weights[0].device.type, FIRST_LOSS_SCALE, enabled=dtype == torch.float16
        )

        live_norms: list[Any] = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
        self.statistics = [values for layer in live_norms for values in (layer.running_mean, layer.running_var)]
        self._good_statistics = torch.cat(self.statistics) if live_norms else None

    def backward(self, loss: Tensor) -> None:
        # Times 1, or NaN if the loss is not finite: that spoils the gradient, which every rank then shares.
        self.scaler.scale(loss * (1 + 0 * loss.detach())).backward()

    def step(self, step: int, done: float) -> Tensor:
        """Apply the gradients, clipped. Returns their norm; if that is not finite, nothing has changed."""
        self.rate = self.config.lr * rate_factor(step, done, self.config.warmup_steps)
        for group in self.inner.param_groups:
            group["lr"] = self.rate * group["factor"]
        self.scaler.unscale_(self.inner)
        gradients = [weight.grad for weight in self.weights if weight.grad is not None]
        norm = nn.utils.get_total_norm(gradients, foreach=True)
        bad = ~norm.isfinite()
        # A fused optimiser divides by the one and skips on the other, on the device.
        self.inner.grad_scale = (norm / self.config.clip_norm).clamp(min=1)
        self.inner.found_inf = bad.float()
        self.inner.step()
        self.inner.zero_grad()
        self.scaler.update()
        self._undo_statistics_if(bad)
        return norm

    def load(self, optimizer: dict[str, Any], scaler: dict[str, Any]) -> None:
        self.inner.load_state_dict(optimizer)
        if scaler:
            self.scaler.load_state_dict(scaler)

    @torch.no_grad()
    def _undo_statistics_if(self, bad: Tensor) -> None:
        """A bad forward pass has already changed live BatchNorm."""
        if self._good_statistics is not None:
            self._good_statistics = torch.where(bad, self._good_statistics, torch.cat(self.statistics))
            torch._foreach_copy_(self.statistics, self._good_statistics.split([len(one) for one in self.statistics]))
