"""Faster implementations of the operations in a Transformer layer.

In bf16, torch's default implementations waste a third of the time, on CPUs and GPUs alike. Shapes use B for the batch
size, T for the sequence length and H for the hidden size.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

LinearParameters = tuple[Tensor, Tensor]  # the weight and the bias

GELU_APPROXIMATIONS = {"gelu_pytorch_tanh": "tanh", "gelu": "none"}  # by `hidden_act` in a transformers config


def _is_bf16_on_cpu(states: Tensor) -> bool:
    """Return whether `states` is a bf16 tensor on a CPU."""
    return states.device.type == "cpu" and states.dtype == torch.bfloat16


def _is_bf16_on_gpu(states: Tensor) -> bool:
    """Return whether `states` is a bf16 tensor on a GPU."""
    return states.is_cuda and states.dtype == torch.bfloat16


def apply_layer_norm(norm: Any, states: Tensor) -> Tensor:
    """Return `norm(states)`, without leaving bf16 on a GPU.

    CUDA autocast would convert `states` to fp32 and back, although the bf16 kernel accumulates in fp32 anyway.
    """
    if not _is_bf16_on_gpu(states) or norm.weight.dtype == states.dtype:
        return norm(states)
    with torch.autocast("cuda", enabled=False):
        return F.layer_norm(states, norm.normalized_shape, norm.weight.bfloat16(), norm.bias.bfloat16(), norm.eps)


def apply_fused_linears(linears: Sequence[Any], states: Tensor) -> Sequence[Tensor]:
    """Return the output of each of the equally sized `linears` for `states`.

    In bf16 on a GPU, they run as one matrix product, which reads `states` only once.
    """
    if not _is_bf16_on_gpu(states):
        return [linear(states) for linear in linears]
    weight = torch.cat([linear.weight for linear in linears])
    bias = torch.cat([linear.bias for linear in linears])
    return F.linear(states, weight, bias).chunk(len(linears), -1)


def apply_feed_forward(mlp: Any, states: Tensor) -> Tensor:
    """Return `mlp(states)` for the feed-forward module of a SigLIP or CLIP layer.

    bf16 inference on a GPU fuses the first linear layer and the tanh GELU into one kernel. Training on a CPU replaces
    the tanh GELU by the exact one, which is three times as fast there and differs by at most 0.0005.
    """
    gelu_approximation = GELU_APPROXIMATIONS.get(mlp.config.hidden_act)
    if _is_bf16_on_gpu(states) and not torch.is_grad_enabled() and gelu_approximation == "tanh":
        weight, bias = mlp.fc1.weight.bfloat16(), mlp.fc1.bias.bfloat16()
        activations = torch._addmm_activation(bias, states.flatten(0, -2), weight.T, use_gelu=True)
        return mlp.fc2(activations).view(states.shape)
    activation = F.gelu if gelu_approximation and mlp.training and states.is_cpu else mlp.activation_fn
    return mlp.fc2(activation(mlp.fc1(states)))


def compute_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool) -> Tensor:
    """Return scaled dot-product attention for tensors of shape [B, head_count, T, head_dim].

    In bf16 on a CPU, two matrix products are faster than the flash attention kernel at a tower's sequence lengths.
    """
    if _is_bf16_on_cpu(query) and not is_causal and (mask is None or mask.is_floating_point()):
        logits = (query * query.shape[-1] ** -0.5) @ key.mT
        return (logits if mask is None else logits + mask).softmax(-1) @ value
    return F.scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal)


def compute_single_query_attention(
    query: Tensor,
    states: Tensor,
    key_projection: LinearParameters,
    value_projection: LinearParameters,
    attention_bias: Tensor,
) -> Tensor:
    """Return the [B, H] output of multi-head attention from one query for each input.

    The products are reassociated, so that the key and value projections are applied once instead of to every token.

    Args:
        query: The projected query, [B or 1, head_count, head_dim].
        states: The tokens to attend to, [B, T, H], before the key and value projections.
        key_projection: The weight and bias that would compute the keys from `states`.
        value_projection: The weight and bias that would compute the values from `states`.
        attention_bias: [B, T] values that are added to the attention logits.
    """
    head_count, head_dim = query.shape[1:]
    key_weight, key_bias, value_weight, value_bias = (
        parameter.unflatten(0, (head_count, -1)) for parameter in (*key_projection, *value_projection)
    )
    query = query * head_dim**-0.5
    logits = (torch.einsum("bhd,hdw->bhw", query, key_weight) @ states.mT).float()
    # The key bias shifts all logits equally and so has no effect, but DDP waits for its gradient.
    logits = logits + (query * key_bias).sum(2, keepdim=True)
    probabilities = (logits + attention_bias[:, None]).softmax(2).to(states.dtype)  # [B, head_count, T]
    return (torch.einsum("bhw,hdw->bhd", probabilities @ states, value_weight) + value_bias).flatten(1)
