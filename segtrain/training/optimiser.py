"""One optimiser step: the schedule, clipping, skipping bad steps and the weights' EMA, with no host read."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from segtrain.checkpoint import TrainingState
from segtrain.config.run_config import OptimiserConfig
from segtrain.model import outline
from segtrain.training.muon import Muon

ADAM_BETAS, SGD_MOMENTUM = (0.9, 0.99), 0.9
# Under fp16, the mask head's gradients underflow unless the loss is scaled about as high as the others can bear.
FIRST_LOSS_SCALE, LEAST_FIRST_LOSS_SCALE, STEPS_TO_DOUBLE_THE_SCALE = 2.0**18, 2.0**8, 200
EMA_WARMUP = 9  # Early on, the decay is step / (step + this), so that the first weights are soon forgotten.

# Shares of the learning rate.
OUTLINE_RATE = 10.0  # under AdamW, whose steps move a narrow layer's output little
MUON_RATE, MUON_BACKBONE_RATE = 7.0, 2.8  # Orthogonal updates can be larger than AdamW's, and are fewer.
PREDICTOR_RATE, FC6_RATE = 4.0, 0.2  # beside Muon. Predictors start near zero, and fc6 sums 12,544 inputs.

BACKBONE, LAST_STAGE, FC6 = "backbone.body.", "backbone.body.layer4.", "roi_heads.box_head.fc6.weight"
PREDICTORS = (
    "rpn.head.cls_logits.",
    "rpn.head.bbox_pred.",
    "roi_heads.box_predictor.",
    "roi_heads.mask_predictor.mask_fcn_logits.",
)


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
        for_muon = {name: weight for name, weight in trained.items() if _suits_muon(name, weight, config)}
        self.muon = Muon(_groups(for_muon, config), config.lr, config.weight_decay, dtype) if for_muon else None
        groups = _groups({name: weight for name, weight in trained.items() if name not in for_muon}, config)

        self.inner: Any
        if config.optimizer != "sgd":
            self.inner = torch.optim.AdamW(groups, config.lr, ADAM_BETAS, weight_decay=config.weight_decay, fused=True)
        else:
            self.inner = torch.optim.SGD(groups, config.lr, SGD_MOMENTUM, weight_decay=config.weight_decay, fused=True)
            for weight in self.weights:  # If its first step is skipped, fused SGD leaves these uninitialised.
                self.inner.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        self.scaler = torch.amp.GradScaler(
            self.weights[0].device.type,
            FIRST_LOSS_SCALE,
            growth_interval=STEPS_TO_DOUBLE_THE_SCALE,
            enabled=dtype == torch.float16,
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
        for optimiser in self._optimisers:
            for group in optimiser.param_groups:
                group["lr"] = self.rate * group["factor"]
            self.scaler.unscale_(optimiser)
        gradients = [weight.grad for weight in self.weights if weight.grad is not None]
        norm = nn.utils.get_total_norm(gradients, foreach=True)
        bad = ~norm.isfinite()
        for optimiser in self._optimisers:  # Each divides by the one and skips on the other, on the device.
            optimiser.grad_scale = (norm / self.config.clip_norm).clamp(min=1)
            optimiser.found_inf = bad.float()
            optimiser.step()
        self.zero_grad()
        self.scaler.update()
        self._undo_statistics_if(bad)
        return norm

    def began_too_high(self, norm: Tensor) -> bool:
        """Whether a run's first step should be made again, at the halved loss scale. It takes a host read."""
        return self.scaler.get_scale() >= LEAST_FIRST_LOSS_SCALE and not norm.isfinite()

    def zero_grad(self) -> None:
        for optimiser in self._optimisers:
            optimiser.zero_grad()

    def state(self, weights: dict[str, Tensor] | None) -> TrainingState:
        return {
            "weights": weights,
            "optimizer": self.inner.state_dict(),
            "muon": self.muon.state_dict() if self.muon else None,
            "scaler": self.scaler.state_dict(),
        }

    def load(self, state: TrainingState) -> None:
        self.inner.load_state_dict(state["optimizer"])
        if self.muon and state["muon"]:
            self.muon.load_state_dict(state["muon"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])

    @property
    def _optimisers(self) -> list[Any]:
        return [self.inner, self.muon] if self.muon else [self.inner]

    @torch.no_grad()
    def _undo_statistics_if(self, bad: Tensor) -> None:
        """A bad forward pass has already changed live BatchNorm."""
        if self._good_statistics is not None:
            self._good_statistics = torch.where(bad, self._good_statistics, torch.cat(self.statistics))
            torch._foreach_copy_(self.statistics, self._good_statistics.split([len(one) for one in self.statistics]))


def _suits_muon(name: str, weight: Tensor, config: OptimiserConfig) -> bool:
    """Hidden convolutions do. The last stage and the box head are so wide that it would cost more than it gains."""
    is_hidden_convolution = weight.ndim == 4 and not name.startswith((*PREDICTORS, outline.NAME))
    return config.optimizer == "muon" and is_hidden_convolution and not name.startswith(LAST_STAGE)


def _groups(weights: Mapping[str, Tensor], config: OptimiserConfig) -> list[dict[str, Any]]:
    """One for each kind of layer, with its share of the learning rate. Checkpoints rely on their order."""
    groups: dict[str, dict[str, Any]] = {}
    for name, weight in weights.items():
        kind, factor = _kind_and_factor(name, weight, config)
        groups.setdefault(kind, {"params": [], "factor": factor})["params"].append(weight)
    return [groups[kind] for kind in ("heads", "backbone", "predictors", "fc6", "outline") if kind in groups]


def _kind_and_factor(name: str, weight: Tensor, config: OptimiserConfig) -> tuple[str, float]:
    is_muons = _suits_muon(name, weight, config)
    if name.startswith(BACKBONE):
        return "backbone", config.backbone_lr_factor * (MUON_BACKBONE_RATE if is_muons else 1)
    if name.startswith(outline.NAME):
        return "outline", 1.0 if config.optimizer == "sgd" else OUTLINE_RATE
    if config.optimizer == "muon" and name.startswith(PREDICTORS):
        return "predictors", PREDICTOR_RATE
    if config.optimizer == "muon" and name == FC6:
        return "fc6", FC6_RATE
    return "heads", MUON_RATE if is_muons else 1.0
