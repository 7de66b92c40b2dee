"""Compares embedding and training steps with open_clip's, on the best available device and a random SigLIP B/16.

    PYTHONPATH=platform python benchmarks/core.py RSICD_DIRECTORY [--photos JPEG_DIRECTORY] [--batch 256] [--only WORD]

It needs open_clip but not Ray, and downloads only a tokenizer. The implementations of a case alternate in each round.
Utilization is relative to the measured FLOP/s of large matrix products, and counts only the layers that run.
"""

import argparse
import gc
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, islice
from operator import methodcaller
from pathlib import Path
from statistics import median
from typing import NamedTuple

import pyarrow.parquet as pq
import torch
import transformers

import benchmark_environment  # noqa: F401
from baselines.open_clip_core import OpenClipWorkloads
from core_workloads import CrossrayWorkloads, Workload
from crossray.inference.encoder import Encoder
from crossray.methods import METHODS
from crossray.modality import MODALITIES
from crossray.model.device import TORCH_DTYPES, choose_device, choose_precision
from crossray.model.inputs import preprocess_image, preprocess_text
from crossray.model.pretrained import convert_transformers_model
from crossray.model.serialization import save_model
from crossray.model.spec import ImagePreprocessingSpec, ModelSpec
from crossray.preprocessing.image import Resize

DEVICE = choose_device()
PRECISION = choose_precision(DEVICE)
IS_GPU = DEVICE.type == "cuda"
OPEN_CLIP_DEFAULT_PRECISION = "amp_bf16" if PRECISION == "bf16" else "fp32"
OPEN_CLIP_FASTEST_PRECISION = "pure_bf16" if PRECISION == "bf16" else "fp32"


class Case(NamedTuple):
    """One task to time, with the functions that create its workload for Crossray and, if it has one, for open_clip."""

    title: str
    flops_per_row: float  # 0 to report no utilization
    create_crossray_workload: Callable[[CrossrayWorkloads], Workload]
    create_open_clip_workload: Callable[[OpenClipWorkloads], Workload] | None = None
    is_training: bool = False
    is_compilable: bool = True


def write_random_model(directory: Path, layer_count: int, tokenizer_name: str) -> None:
    """Save a randomly initialized SigLIP B/16 with `layer_count` layers per tower in `directory`."""
    config = {"num_hidden_layers": layer_count}
    with DEVICE:
        model = transformers.SiglipModel(transformers.SiglipConfig(text_config=config, vision_config=dict(config)))
    preprocessing = ImagePreprocessingSpec(Resize(224, 224, 3), [0.5] * 3, [0.5] * 3)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name)
    save_model(convert_transformers_model(model.cpu(), tokenizer, preprocessing, "random"), directory)


def measure_peak_flops() -> float:
    """Return the FLOP/s of the device for large matrix products, as the best of three measurements."""
    size, product_count = 8192 if IS_GPU else 2048, 10
    left, right = torch.randn(2, size, size, device=DEVICE, dtype=TORCH_DTYPES[PRECISION])

    def multiply_matrices() -> int:
        sum((left @ right)[0, 0] for _ in range(product_count)).item()
        return product_count * 2 * size**3

    return max(measure_rate(multiply_matrices) for _ in range(3))


def measure_rate(workload: Workload) -> float:
    """Run `workload` once, and return the count that it reports per second."""
    start_time = time.perf_counter()
    return workload() / (time.perf_counter() - start_time)


def estimate_row_flops(spec: ModelSpec, layer_count: int) -> tuple[float, float]:
    """Return the FLOPs of `layer_count` layers for one image and for one text.

    The text tower's last layer is not counted, because it computes only the pooled token.
    """
    return spec.image.estimate_flops(layer_count), spec.text.estimate_flops(layer_count - 1)


def list_inference_cases(spec: ModelSpec, files: dict[str, list[bytes]], options: argparse.Namespace) -> Iterator[Case]:
    """Yield the cases that embed preprocessed rows, each set of encoded image `files`, and single queries."""
    batch_size, batch_count, core_count = options.batch, options.passes, os.cpu_count() or 1
    image_flops, text_flops = estimate_row_flops(spec, options.depth)
    for modality, row_count, flops in (("image", batch_size, image_flops), ("text", 4 * batch_size, text_flops)):
        create = methodcaller("create_embedding_workload", modality, row_count, 2 * batch_count)
        yield Case(f"Embedding {modality}s", flops, create, create)
    for name, images in files.items():
        repeated_images = list(islice(cycle(images), 2 * batch_size * core_count))
        create = methodcaller("create_file_workload", repeated_images, batch_size // 2, core_count)
        yield Case(f"Embedding files: {name}", image_flops, create, create, is_compilable=False)
    create = methodcaller("create_query_workload", "text", batch_count)
    yield Case("One text at a time", text_flops, create, create, is_compilable=False)


def list_training_cases(spec: ModelSpec, options: argparse.Namespace) -> Iterator[Case]:
    """Yield the cases that train all layers, and those that train the top two blocks with each method."""
    configure = partial(methodcaller, "create_training_workload", options.batch, options.passes // 2)
    image_flops, text_flops = estimate_row_flops(spec, options.depth)
    for caption_count in (1, 5):
        yield Case(
            f"Training all layers, captions per image: {caption_count}",
            3 * (image_flops / caption_count + text_flops),  # the backward pass costs twice the forward pass
            configure(captions_per_image=caption_count, trained_blocks="all"),
            configure(trained_blocks="all"),
            is_training=True,
        )
    top_flops = 3 * sum(estimate_row_flops(spec, 2))
    yield Case("Training the top two blocks", top_flops, configure(), configure(trained_blocks=2), is_training=True)
    for settings in [*({"method": method} for method in METHODS if method != "contrastive"), {"token_share": 0.25}]:
        yield Case(f"The same with {settings}", 0, configure(**settings), is_training=True, is_compilable=False)


def list_implementations(
    case: Case, create_crossray: Callable[[bool], CrossrayWorkloads], layer_count: int
) -> Iterator[tuple[str, Callable[[], Workload]]]:
    """Yield the name and workload factory of each implementation of `case`. Ratios are relative to the first."""

    def create_open_clip_workload(precision: str, is_compiled: bool) -> Workload:
        return case.create_open_clip_workload(OpenClipWorkloads(DEVICE, layer_count, precision, is_compiled))

    def create_crossray_workload(is_compiled: bool) -> Workload:
        return case.create_crossray_workload(create_crossray(is_compiled))

    if case.create_open_clip_workload:
        fastest_precision = OPEN_CLIP_DEFAULT_PRECISION if case.is_training else OPEN_CLIP_FASTEST_PRECISION
        for precision in dict.fromkeys([OPEN_CLIP_DEFAULT_PRECISION, fastest_precision]):
            yield f"open_clip {precision}", partial(create_open_clip_workload, precision, False)
        if case.is_compilable:
            yield (
                f"open_clip {fastest_precision}, compiled",
                partial(create_open_clip_workload, fastest_precision, True),
            )
    yield "Crossray", partial(create_crossray_workload, False)
    if case.is_compilable:
        yield "Crossray, compiled", partial(create_crossray_workload, True)


def run_case(case: Case, factories: dict[str, Callable[[], Workload]], round_count: int, peak_flops: float) -> None:
    """Warm up and time each implementation in `factories`, and print one table row for each."""
    workloads, first_call_cells = {}, {}
    for name, create_workload in factories.items():
        gc.collect()
        initial_bytes = torch.cuda.memory_allocated() if IS_GPU else 0
        if IS_GPU:
            torch.cuda.reset_peak_memory_stats()
        workloads[name] = create_workload()
        start_time = time.perf_counter()
        workloads[name]()
        peak_gib = (torch.cuda.max_memory_allocated() - initial_bytes) / 2**30 if IS_GPU else 0
        first_call_cells[name] = f"{peak_gib:.1f} | {time.perf_counter() - start_time:.0f}"

    rates_by_name: dict[str, list[float]] = {name: [] for name in workloads}
    for _ in range(round_count):
        for name, workload in workloads.items():
            rates_by_name[name].append(measure_rate(workload))
    for name, rates in rates_by_name.items():
        reference_rate = median(next(iter(rates_by_name.values())))
        ratio = f"{median(rates) / reference_rate:.2f}" if case.create_open_clip_workload else ""
        has_utilization = case.flops_per_row and name.startswith("Crossray")
        utilization = f"{median(rates) * case.flops_per_row / peak_flops:.0%}" if has_utilization else ""
        digits = 2 if min(rates) < 100 else 0
        speed = f"{median(rates):,.{digits}f} ({min(rates):,.{digits}f} to {max(rates):,.{digits}f})"
        print(f"| {case.title} | {name} | {speed} | {ratio} | {utilization} | {first_call_cells[name]} |", flush=True)
    torch.compiler.reset()  # otherwise later cases would exceed the recompile limit and run uncompiled


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rsicd", type=Path)
    parser.add_argument("--photos", type=Path, help="a directory of larger JPEG files")
    parser.add_argument("--tokenizer", default="google/siglip-base-patch16-224")
    parser.add_argument("--only", default="", help="a regular expression that 'CASE: IMPLEMENTATION' must match")
    parser.add_argument("--batch", type=int, default=256, help="images per batch")
    parser.add_argument("--depth", type=int, default=12, help="layers per tower")
    parser.add_argument("--passes", type=int, default=16, help="scales the number of batches in a measurement")
    parser.add_argument("--rounds", type=int, default=3, help="measurements of each implementation")
    options = parser.parse_args()
    items = pq.read_table(sorted(options.rsicd.glob("validation-*.parquet"))).to_pylist()
    files = {"RSICD": [item["image"]["bytes"] for item in items]}
    if options.photos:
        files["photos"] = [file.read_bytes() for file in options.photos.glob("*.jpg")]
    peak_flops, device_name = measure_peak_flops(), torch.cuda.get_device_name() if IS_GPU else "CPU"
    print(f"{device_name}, {os.cpu_count()} cores, torch {torch.__version__}: {peak_flops:.3g} FLOP/s in {PRECISION}")
    with tempfile.TemporaryDirectory() as temporary_directory:
        model_directory = Path(temporary_directory)
        write_random_model(model_directory, options.depth, options.tokenizer)
        spec = ModelSpec.from_directory(model_directory)
        rows = {
            "image": [preprocess_image(file, spec.image) for file in files["RSICD"]],
            "text": [preprocess_text(text) for item in items for text in item["captions"]],
        }
        for modality in MODALITIES:
            expected = Encoder(model_directory, "cpu", "fp32").encode_rows(modality, rows[modality][:8]).vectors
            actual = Encoder(model_directory).encode_rows(modality, rows[modality][:8]).vectors
            print(f"Lowest cosine of {modality}s to fp32 on the CPU: {(expected * actual).sum(1).min():.4f}")
        print("| Case | | Rows per second | Ratio | Utilization | Peak GPU GiB | First call, s |\n" + "|---" * 7 + "|")
        for case in [*list_inference_cases(spec, files, options), *list_training_cases(spec, options)]:
            factories = list_implementations(case, partial(CrossrayWorkloads, model_directory, rows), options.depth)
            selected = {name: create for name, create in factories if re.search(options.only, f"{case.title}: {name}")}
            run_case(case, selected, options.rounds, peak_flops)


if __name__ == "__main__":
    main()
