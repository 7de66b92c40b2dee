"""The optimizer's parameter groups and its learning rate schedule."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from crossray.training.settings import TrainingSettings

# Matches the names of randomly initialized parameters, which train at `head_learning_rate`.
_NEW_PARAMETER_PATTERN = re.compile(r"^method\.|\.(fresh|token_head|reranker)\.")


def build_optimizer(parameters: Mapping[str, nn.Parameter], settings: TrainingSettings) -> torch.optim.AdamW:
    """Return a fused AdamW for `parameters`, which are keyed by their names in `Trainer.root_module`.

    New and pretrained layers have separate peak learning rates, and only matrices have weight decay. Call
    `scale_learning_rates` before each step.
    """
    parameters_by_group: dict[tuple[bool, bool], list[nn.Parameter]] = {}
    for name, parameter in parameters.items():
        is_new, is_matrix = bool(_NEW_PARAMETER_PATTERN.search(name)), parameter.ndim > 1
        parameters_by_group.setdefault((is_new, is_matrix), []).append(parameter)
    groups: list[dict[str, Any]] = [
        {
            "params": group_parameters,
            "peak_lr": settings.head_learning_rate if is_new else settings.peak_learning_rate,
            "weight_decay": settings.weight_decay if is_matrix else 0.0,
        }
        for (is_new, is_matrix), group_parameters in parameters_by_group.items()
    ]
    return torch.optim.AdamW(groups, fused=True)


def scale_learning_rates(optimizer: torch.optim.Optimizer, factor: float) -> None:
    """Set the learning rate of each group of an `optimizer` from `build_optimizer` to `factor` times its peak."""
    for group in optimizer.param_groups:
        group["lr"] = factor * group["peak_lr"]


def compute_learning_rate_factor(step: int, step_count: int, warmup_fraction: float) -> float:
    """Return the learning rate of the zero-based `step` as a fraction of its peak.

    It rises linearly over the first `warmup_fraction` of `step_count` steps, and then follows a cosine toward 0.
    """
    warmup_steps = max(1, round(warmup_fraction * step_count))
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    return (1 + math.cos(math.pi * (step + 1 - warmup_steps) / (step_count + 1 - warmup_steps))) / 2
