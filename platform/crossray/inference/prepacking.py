"""Speeds up bf16 inference on a CPU by converting a tower's linear layers to oneDNN's weight layout in advance."""

import torch
from torch import Tensor, nn

from crossray.model.kernels import GELU_APPROXIMATIONS
from crossray.model.towers.base import Tower

_TYPICAL_TOKEN_COUNT = 1024  # the number of input rows for which oneDNN optimizes the layout of the weights


class _PackedLinear(nn.Module):
    """A oneDNN linear layer whose weights are reordered once instead of at every call, with an optional fused GELU."""

    def __init__(self, linear: nn.Linear, gelu_approximation: str | None = None) -> None:
        """Reorder the weight of `linear` for oneDNN, and fuse a GELU if `gelu_approximation` is set."""
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), _TYPICAL_TOKEN_COUNT)
        self.bias = linear.bias
        self.post_operation: tuple[str, list[float], str] = (
            ("gelu", [], gelu_approximation) if gelu_approximation else ("none", [], "")
        )

    def forward(self, states: Tensor) -> Tensor:
        """Apply the linear layer and any fused GELU to `states` [..., in_features]."""
        return torch.ops.mkldnn._linear_pointwise(states, self.weight, self.bias, *self.post_operation)


def prepack_linear_layers(tower: Tower) -> None:
    """Replace the linear modules in the layers of `tower` by prepacked oneDNN ones, if the CPU supports bf16.

    Afterwards the tower can be used for inference only, and cannot be saved.
    """
    if tower.spec.has_frozen_backbone:  # an arbitrary backbone may read the weights of its linear modules directly
        return
    if not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return
    gelu_approximation = GELU_APPROXIMATIONS.get(getattr(tower.backbone.config, "hidden_act", ""))
    excluded_linears = tower.directly_accessed_linears
    torch_layers = tower.layers[tower.frozen_layer_count :] if tower.int8_graph else tower.layers
    for module in [module for layer in torch_layers for module in layer.modules()]:
        first_linear = getattr(module, "fc1", None)
        if gelu_approximation and isinstance(first_linear, nn.Linear):
            module.fc1 = _PackedLinear(first_linear, gelu_approximation)
            module.activation_fn = nn.Identity()
        for name, child in module.named_children():
            if isinstance(child, nn.Linear) and child not in excluded_linears:
                setattr(module, name, _PackedLinear(child))
