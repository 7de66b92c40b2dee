"""The collective operations of distributed training.

Without an initialized process group the world size is 1, and each operation leaves its input unchanged.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F

from crossray.model.towers.batch import TowerOutput


def get_world_size() -> int:
    """Return the number of ranks in the process group, or 1 if there is no group."""
    return dist.get_world_size() if dist.is_initialized() else 1


def get_rank() -> int:
    """Return the rank of this process, or 0 if there is no process group."""
    return dist.get_rank() if dist.is_initialized() else 0


def all_reduce_max(value: int, device: torch.device) -> int:
    """Return the maximum of `value` over all ranks, so that all of them can make the same decision."""
    if get_world_size() == 1:
        return value
    maximum = torch.tensor(value, device=device)
    dist.all_reduce(maximum, dist.ReduceOp.MAX)
    return int(maximum)


def all_reduce_mean(tensor: Tensor) -> None:
    """Replace `tensor` in place with its mean over all ranks."""
    if get_world_size() > 1:
        dist.all_reduce(tensor)
        tensor /= get_world_size()


class _AllGatherWithGradient(torch.autograd.Function):
    """A differentiable all-gather along the first dimension.

    The backward pass sums the gradients of all ranks. DDP then averages the parameter gradients over the ranks, which
    gives the gradient that a single process would compute.
    """

    @staticmethod
    def forward(ctx: Any, local_rows: Tensor) -> Tensor:
        """Return the `local_rows` [N, ...] of all ranks, concatenated to [world_size * N, ...]."""
        rows_by_rank = [torch.empty_like(local_rows) for _ in range(get_world_size())]
        dist.all_gather(rows_by_rank, local_rows)
        return torch.cat(rows_by_rank)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        """Sum the gradient over all ranks, and return the part for this rank's rows."""
        summed_gradient = gradients[0].clone(memory_format=torch.contiguous_format)
        dist.all_reduce(summed_gradient)
        return summed_gradient.chunk(get_world_size())[get_rank()]


def all_gather_rows(local_rows: Tensor, row_count: int) -> Tensor:
    """Concatenate the `local_rows` of all ranks, and return the first `row_count` rows. Gradients flow back.

    `local_rows` must have the same shape on every rank. Rows beyond `row_count` are padding from `select_local_rows`.
    """
    if get_world_size() == 1:
        return local_rows
    return _AllGatherWithGradient.apply(local_rows.contiguous())[:row_count]


def all_gather_outputs(local_output: TowerOutput, row_count: int) -> TowerOutput:
    """Apply `all_gather_rows` to each tensor of `local_output`, padding token features to the longest of any rank."""
    vectors = all_gather_rows(local_output.vectors, row_count)
    if local_output.tokens is None or local_output.mask is None:
        return TowerOutput(vectors)
    token_count = local_output.mask.shape[1]
    padding = all_reduce_max(token_count, vectors.device) - token_count
    tokens = F.pad(local_output.tokens, (0, 0, 0, padding))
    mask = F.pad(local_output.mask.byte(), (0, padding))
    return TowerOutput(vectors, all_gather_rows(tokens, row_count), all_gather_rows(mask, row_count).bool())
