"""Selects a job's engine: int8 if the job amortizes its set-up and it is accurate on the data, else floating point."""

import json
import logging
import math
import time
from collections.abc import Mapping

import numpy as np

from crossray.data.dataset import Dataset
from crossray.errors import JobError, UserError
from crossray.evaluation.int8_validation import (
    INT8_RESULT_SERIALIZER,
    MIN_INPUT_COUNTS,
    MIN_RECALL_PAIRS,
    RECALL_SAMPLE_SIZES,
    Int8Validation,
    Int8ValidationResult,
)
from crossray.inference.engine import Engine, choose_int8_layer_count, compute_graph_key
from crossray.inference.feature_cache import FeatureCache
from crossray.modality import MODALITIES, Modality, deserialize_modality_keys, serialize_modality_keys
from crossray.model.spec import ModelSpec, TowerSpec
from crossray.registry.references import is_version_reference, resolve_version
from crossray.registry.versions import DATASET_TAG, GRAPHS_TAG, get_version
from crossray.release.release import resolve_model_and_engine
from crossray.storage import (
    StoragePath,
    acquire_lock,
    acquire_shared_lock,
    hash_json,
    is_complete,
    read_manifest,
    write_atomically,
    write_manifest,
)
from crossray_cluster.node_info import is_int8_supported_locally
from crossray_jobs.context import JobContext

_RECORD_FORMAT_VERSION = 1
_MAX_VALIDATION_ITEMS = 4096
# The work per node that amortizes each step. int8 saves half of a job's time, and other nodes idle during validation.
_MIN_FLOPS_FOR_COSINE_CHECK = 1e13
_MIN_FLOPS_FOR_RECALL_CHECK = 5e13
_MIN_FLOPS_FOR_GRAPH_BUILD = 1e14
_MIN_FLOPS_FOR_LARGER_RECALL_CHECK = 2e14

logger = logging.getLogger(__name__)


def resolve_model_for_inference(
    context: JobContext, reference: str, dataset: Dataset, allow_validation: bool = True
) -> tuple[StoragePath, Engine]:
    """Return the directory of the model `reference` and the engine with which to embed `dataset`.

    A version that has an index uses that index's engine, so that its embeddings equal those of its service.
    `allow_validation` is passed to `select_engine`. An engine is a floating-point precision, plus any int8 OpenVINO
    models that replace the lower layers.
    """
    model_directory, served_engine = resolve_model_and_engine(context.workspace, reference)
    requested = context.settings.resources.precision
    if served_engine and served_engine.graphs and requested in ("auto", "int8") and _can_use_int8(context):
        return model_directory, served_engine
    if served_engine and requested != "int8":
        return model_directory, Engine(context.precision)
    if requested == "auto" and not allow_validation and (engine := _find_training_engine(context, reference, dataset)):
        return model_directory, engine
    return model_directory, select_engine(context, model_directory, dataset, allow_validation=allow_validation)


def select_engine(
    context: JobContext,
    model_directory: StoragePath,
    dataset: Dataset,
    frozen_layer_counts: Mapping[Modality, int] | None = None,
    allow_validation: bool = True,
) -> Engine:
    """Return the engine for a job that embeds `dataset`, following `resources.precision`.

    An engine is a floating-point precision, plus any int8 OpenVINO models that replace the lower layers.

    Args:
        frozen_layer_counts: If given, the job computes the output of these lower layers instead of embeddings.
        allow_validation: Whether `auto` may spend time on validating int8. If not, it uses only a recorded result.
    """
    requested, float_engine = context.settings.resources.precision, Engine(context.precision)
    if requested not in ("auto", "int8"):
        return float_engine
    is_required, spec = requested == "int8", ModelSpec.from_directory(model_directory)
    sample = _sample_validation_items(dataset)
    graph_keys = _compute_graph_keys(spec, sample, frozen_layer_counts)
    if not graph_keys:
        if is_required:
            minimum = " or ".join(f"{count} {modality}s" for modality, count in MIN_INPUT_COUNTS.items())
            raise UserError(f"int8 needs a SigLIP or CLIP tower, and {minimum} outside the test split for validation.")
        return float_engine
    record_file = dataset.directory / f"engine-{hash_json(serialize_modality_keys(graph_keys), spec.fingerprint)}.json"
    result = _read_validation_record(context, record_file)
    if not (result or is_required or allow_validation):
        return float_engine
    remaining_flops = _estimate_uncached_flops(context, spec, dataset, float_engine, frozen_layer_counts)
    if not (result or is_required) and remaining_flops < _MIN_FLOPS_FOR_COSINE_CHECK:
        return float_engine
    if not _can_use_int8(context):
        if is_required:
            raise UserError("int8 needs OpenVINO, x86 CPUs with AVX2, and a cluster without GPUs.")
        return float_engine
    if not result:
        node_count = 1 if context.session.is_embedded else context.session.resources.node_count
        flops_per_node = math.inf if is_required else remaining_flops / node_count
        with acquire_lock(record_file):
            result = _read_validation_record(context, record_file)  # a concurrent job may have written it
            result = result or _validate_int8(context, model_directory, sample, graph_keys, flops_per_node)
            if not result:
                return float_engine
            write_manifest(record_file, _RECORD_FORMAT_VERSION, INT8_RESULT_SERIALIZER.serialize(result))
    if not result.graphs:
        if is_required:
            raise UserError(f"int8 is not accurate enough on this data ({result}).")
        logger.info(f"Engine: {float_engine}, as int8 is not accurate enough on this data ({result})")
        return float_engine
    int8_engine = _create_int8_engine(context, result.graphs)
    if not is_required:
        int8_flops = _estimate_uncached_flops(context, spec, dataset, int8_engine, frozen_layer_counts)
        if int8_flops > 2 * remaining_flops:  # most results are already cached in floating point
            return float_engine
    logger.info(f"Engine: int8 ({result})")
    return int8_engine


def is_engine_usable(context: JobContext, engine: Engine) -> bool:
    """Return whether the int8 OpenVINO models of `engine`, if it has any, exist and can run on the workers."""
    return not engine.graphs or (engine.is_complete and context.session.run_on_worker(is_int8_supported_locally))


def open_feature_cache(
    context: JobContext, engine: Engine, modality: Modality, tower: TowerSpec, layer_count: int | None = None
) -> FeatureCache:
    """Return the cache of the embeddings of `tower`, or of the activations after its lowest `layer_count` layers."""
    return FeatureCache(context.workspace.lock_cache_directory(engine.compute_cache_key(modality, tower, layer_count)))


def _can_use_int8(context: JobContext) -> bool:
    """Return whether the cluster has no GPUs and a worker's CPU supports int8 inference."""
    return not context.session.has_gpus and context.session.run_on_worker(is_int8_supported_locally)


def _create_int8_engine(context: JobContext, graph_names: Mapping[Modality, str]) -> Engine:
    """Return an `Engine` with the job's precision and the int8 OpenVINO model directories `graph_names`."""
    return Engine.from_graph_names(context.workspace, context.precision, graph_names)


def _find_training_engine(context: JobContext, reference: str, dataset: Dataset) -> Engine | None:
    """Return the int8 `Engine` with which the version `reference` was trained on `dataset`.

    Evaluation then reports the scores that training reported, and reuses its cache. Return None if `reference` was not
    trained in int8 on `dataset`, or if its int8 models are missing or cannot run here.
    """
    if not is_version_reference(reference):
        return None
    version = resolve_version(context.workspace, reference)
    tags = get_version(context.workspace, version.name, version.number).tags
    if tags.get(DATASET_TAG) != dataset.directory.name:
        return None
    engine = _create_int8_engine(context, deserialize_modality_keys(json.loads(tags.get(GRAPHS_TAG, "{}"))))
    return engine if engine.graphs and engine.is_complete and _can_use_int8(context) else None


def _sample_validation_items(dataset: Dataset) -> Dataset:
    """Return a fixed random sample of `dataset` for validating int8, without test items unless all are test items."""
    items = dataset.filter_items(dataset.items["split"].to_numpy() != "test") or dataset
    return items.filter_items(np.random.default_rng(0).permutation(len(items)) < _MAX_VALIDATION_ITEMS)


def _compute_graph_keys(
    spec: ModelSpec, sample: Dataset, layer_counts: Mapping[Modality, int] | None
) -> dict[Modality, str]:
    """Return the directory name prefix of the int8 OpenVINO model of each tower that can be quantized.

    A tower is omitted if it does not support int8, or if `sample` has too few inputs to validate it. `layer_counts`
    gives the number of layers to quantize, by default that for inference.
    """
    if layer_counts is None:
        layer_counts = {modality: choose_int8_layer_count(spec.get_tower(modality)) for modality in MODALITIES}
    graph_keys = {}
    for modality, layer_count in layer_counts.items():
        tower = spec.get_tower(modality)
        key = compute_graph_key(tower, layer_count)
        if key and len(sample.get_tower_inputs(tower)[0]) >= MIN_INPUT_COUNTS[modality]:
            graph_keys[modality] = key
    return graph_keys


def _read_validation_record(context: JobContext, record_file: StoragePath) -> Int8ValidationResult | None:
    """Return the int8 validation result in `record_file`, or None if the file or one of its int8 models is missing."""
    if not record_file.is_file():
        return None
    result = INT8_RESULT_SERIALIZER.deserialize(read_manifest(record_file, _RECORD_FORMAT_VERSION))
    return result if _create_int8_engine(context, result.graphs).is_complete else None


def _validate_int8(
    context: JobContext,
    model_directory: StoragePath,
    sample: Dataset,
    graph_keys: Mapping[Modality, str],
    flops_per_node: float,
) -> Int8ValidationResult | None:
    """Validate the latest existing int8 graphs on `sample`. If none pass, build and validate new ones.

    Returns None if a job of `flops_per_node` is too short to amortize the validation, or if the validation crashes. An
    int8 graph is a tower's lower layers, quantized and saved as an OpenVINO model in a directory.
    """
    engines_directory = context.workspace.root / "engines"
    new_graphs, latest_graphs = {}, {}
    for modality, key in graph_keys.items():
        candidates = sorted(engines_directory.glob(f"{key}-*"), key=str)
        existing_graphs = [graph for graph in candidates if is_complete(acquire_shared_lock(graph))]
        new_graphs[modality] = acquire_shared_lock(engines_directory / f"{key}-{time.time_ns():x}")
        latest_graphs[modality] = existing_graphs[-1] if existing_graphs else new_graphs[modality]
    model_fingerprint, result = ModelSpec.from_directory(model_directory).fingerprint, None
    for graphs in [latest_graphs, new_graphs] if latest_graphs != new_graphs else [new_graphs]:
        needs_build = any(graph in new_graphs.values() for graph in graphs.values())
        graph_names = serialize_modality_keys({modality: graph.name for modality, graph in graphs.items()})
        recall_marker_file = engines_directory / f"judged-{hash_json(graph_names, model_fingerprint)}"
        checks_recall = len(sample.select_paired_items()) >= MIN_RECALL_PAIRS and not recall_marker_file.is_file()
        min_flops = _MIN_FLOPS_FOR_RECALL_CHECK if checks_recall else _MIN_FLOPS_FOR_COSINE_CHECK
        if flops_per_node < (_MIN_FLOPS_FOR_GRAPH_BUILD if needs_build else min_flops):
            return None
        is_long_job = flops_per_node >= _MIN_FLOPS_FOR_LARGER_RECALL_CHECK
        sample_sizes = (RECALL_SAMPLE_SIZES if is_long_job else RECALL_SAMPLE_SIZES[:1]) if checks_recall else ()
        validation = Int8Validation(model_directory, context.precision, sample, graphs, sample_sizes)
        result = _run_validation(context, validation, needs_build)
        if result is None or result.graphs:
            if result and checks_recall:
                write_atomically(recall_marker_file, b"")
            break
    return result


def _run_validation(context: JobContext, validation: Int8Validation, needs_build: bool) -> Int8ValidationResult | None:
    """Run the int8 `validation` on a worker, and return its result, or None if it crashes.

    If `resources.precision` is int8, a crash raises `JobError` instead.
    """
    logger.info(
        "Building the int8 engine, once for these weights" if needs_build else "Checking the int8 engine on this data"
    )
    try:
        use_all_cores = needs_build or not context.session.is_embedded
        return context.session.run_on_worker(validation.run, use_all_cores=use_all_cores)
    except Exception as error:
        cause = getattr(error, "cause", error)
        if context.settings.resources.precision == "int8":
            raise JobError(f"resources.precision is int8, but the validation of int8 failed: {cause}") from None
        logger.warning(f"Engine: {context.precision}, as the validation of int8 failed: {cause}")
        return None


def _estimate_uncached_flops(
    context: JobContext,
    spec: ModelSpec,
    dataset: Dataset,
    engine: Engine,
    frozen_layer_counts: Mapping[Modality, int] | None,
) -> float:
    """Return the FLOPs for the inputs in `dataset` that have neither embeddings nor activations cached for `engine`."""
    total_flops = 0.0
    for modality in MODALITIES if frozen_layer_counts is None else frozen_layer_counts:
        tower = spec.get_tower(modality)
        keys = dataset.get_tower_inputs(tower)[0]
        if frozen_layer_counts:
            layer_count = frozen_layer_counts[modality]
            caches = [open_feature_cache(context, engine, modality, tower, layer_count)]
        else:
            layer_count = tower.layer_count
            caches = [open_feature_cache(context, engine, modality, tower)]
            if tower.frozen_layer_count:
                caches.append(open_feature_cache(context, engine, modality, tower, tower.frozen_layer_count))
        is_cached = np.any([cache.find_rows(keys)[0] for cache in caches], axis=0)
        total_flops += np.count_nonzero(~is_cached) * tower.estimate_flops(layer_count)
    return total_flops
