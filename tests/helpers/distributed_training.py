"""Computes gradients on several gloo ranks. A spawned process must be able to import its entry point from here."""

from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing

from crossray.training.data_loading import SplitLoader
from helpers.stages import compute_first_gradients


def compute_gradients_on_ranks(
    world_size: int, directory: Path, base_model: Path, loader: SplitLoader, cases: list[dict]
) -> list[list[dict[str, torch.Tensor]]]:
    """Return, for each rank, the result of `compute_first_gradients` with each of the settings in `cases`."""
    torch.multiprocessing.spawn(_run_rank, (world_size, directory, base_model, loader, cases), nprocs=world_size)
    return [torch.load(directory / f"{rank}.pt") for rank in range(world_size)]


def _run_rank(
    rank: int, world_size: int, directory: Path, base_model: Path, loader: SplitLoader, cases: list[dict]
) -> None:
    torch.set_num_threads(1)
    store = dist.FileStore(str(directory / "store"), world_size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
    torch.save([compute_first_gradients(base_model, loader, **case) for case in cases], directory / f"{rank}.pt")
    dist.destroy_process_group()
