"""Chooses this process's device and floating-point precision, and measures their speed."""

import time

import torch

from crossray.model.spec import Precision

TORCH_DTYPES: dict[Precision, torch.dtype] = {"bf16": torch.bfloat16, "fp32": torch.float32}

# The shape of the first feed-forward layer in a base-size Transformer.
_BENCHMARK_INPUT_DIM = 768
_BENCHMARK_OUTPUT_DIM = 3072
_BENCHMARK_REPEAT_COUNT = 4


def choose_device() -> torch.device:
    """Return the CUDA device if torch can use one, and otherwise the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def choose_precision(device: torch.device) -> Precision:
    """Return "bf16" if `device` has native bf16 instructions, and otherwise "fp32", which is faster than emulation."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    capabilities = torch.cpu.get_capabilities()
    return "bf16" if capabilities.get("avx512_bf16") or capabilities.get("amx_bf16") else "fp32"


def measure_flops_per_second(device: torch.device, precision: Precision) -> float:
    """Time a Transformer-sized matrix product on `device` in `precision`, and return its best rate in FLOPs per second.

    Jobs use the rate to estimate their duration.
    """
    row_count = 16384 if device.type == "cuda" else 2048
    inputs = torch.ones(row_count, _BENCHMARK_INPUT_DIM, device=device, dtype=TORCH_DTYPES[precision])
    weight = torch.ones(_BENCHMARK_OUTPUT_DIM, _BENCHMARK_INPUT_DIM, device=device, dtype=TORCH_DTYPES[precision])
    durations = []
    for _ in range(_BENCHMARK_REPEAT_COUNT):
        start_time = time.perf_counter()
        torch.nn.functional.linear(inputs, weight)[0, 0].item()  # item() waits for a GPU to finish
        durations.append(time.perf_counter() - start_time)
    return 2 * row_count * _BENCHMARK_INPUT_DIM * _BENCHMARK_OUTPUT_DIM / min(durations)
