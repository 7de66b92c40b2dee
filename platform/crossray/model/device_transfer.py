"""Copies tensors between the host and a GPU while the GPU continues to compute. Every function also accepts the CPU."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache

import torch
from torch import Tensor


def allocate_staging_buffer(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Return an uninitialized uint8 host tensor to be copied to `device`. For a GPU it is pinned, which allows DMA."""
    with _select_device(device):
        return torch.empty(shape, dtype=torch.uint8, pin_memory=device.type == "cuda")


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` on `device`.

    A copy to a GPU runs on a separate stream, so it blocks the calling thread but not the kernels already queued.
    """
    if tensor.is_cuda or device.type != "cuda":
        return tensor.to(device)
    with _select_device(device), torch.cuda.stream(_get_copy_stream(device)):
        device_tensor = tensor.to(device)
    device_tensor.record_stream(torch.cuda.current_stream(device))
    return device_tensor


def copy_to_host(tensor: Tensor) -> Tensor:
    """Start copying `tensor` to the CPU, and return the destination.

    Call this inside `synchronize_launches`. The destination is valid only after that context exits.
    """
    return tensor.to("cpu", non_blocking=tensor.is_cuda)


@contextmanager
def synchronize_launches(device: torch.device, launch_lock: AbstractContextManager[object]) -> Iterator[None]:
    """Hold `launch_lock` while the body queues work on a GPU `device`, then release it and wait for that work.

    One thread can therefore queue its kernels while another waits for its results. On a CPU this does nothing.
    """
    if device.type != "cuda":
        yield
        return
    with launch_lock, _select_device(device):
        yield
        completion_event = torch.cuda.current_stream().record_event()
    completion_event.synchronize()


def _select_device(device: torch.device) -> AbstractContextManager[object]:
    """Return a context that makes a GPU `device` current. A new thread would otherwise create a context on GPU 0."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


@cache
def _get_copy_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the cached CUDA stream for copies from the host to `device`."""
    return torch.cuda.Stream(device)
