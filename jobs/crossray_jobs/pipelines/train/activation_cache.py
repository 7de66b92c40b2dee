"""Decide which towers' frozen-layer activations a training run caches, and build the loaders that read them."""

import logging

import numpy as np

from crossray.data.dataset import Dataset
from crossray.inference.engine import Engine
from crossray.modality import MODALITIES, Modality
from crossray.model.inputs import InputSource
from crossray.model.spec import ModelSpec
from crossray.progress import format_size
from crossray.storage import StoragePath, get_free_bytes
from crossray.training.data_loading import SplitLoader
from crossray_jobs.context import JobContext
from crossray_jobs.pipelines.batch_inference import EncodingTask, compute_total_flops, fill_feature_caches
from crossray_jobs.pipelines.engine_selection import open_feature_cache, select_engine

_DEFAULT_FREE_DISK_FRACTION = 0.5
_DEFAULT_S3_CACHE_GIB = 500

logger = logging.getLogger(__name__)


class ActivationCachePlan:
    """The activations of `base_model`'s frozen layers that fit within `resources.cache_gib`.

    `dataset` holds every item that the run will read, for training, validation or testing. `tasks` has an entry for
    each modality that is cached, and `required_bytes` is the size of the activations that the caches do not hold yet.
    """

    def __init__(self, context: JobContext, base_model: StoragePath, dataset: Dataset) -> None:
        self._context, self._base_model = context, base_model
        self._spec = ModelSpec.from_directory(base_model)
        self.tasks: dict[Modality, EncodingTask] = {}
        self.required_bytes = 0

        precision, budget_bytes = context.precision, _compute_budget_bytes(context)
        towers = {modality: self._spec.get_tower(modality) for modality in MODALITIES}
        frozen_layer_counts = {
            modality: layer_count
            for modality, tower in towers.items()
            if (layer_count := context.settings.training.count_frozen_layers(tower))
        }
        inputs = {modality: dataset.get_tower_inputs(towers[modality]) for modality in frozen_layer_counts}
        row_bytes = {modality: towers[modality].estimate_hidden_state_bytes(precision) for modality in inputs}
        total_bytes = sum(len(keys) * row_bytes[modality] for modality, (keys, _) in inputs.items())
        if frozen_layer_counts:
            self.engine = select_engine(context, base_model, dataset, frozen_layer_counts, total_bytes <= budget_bytes)
        else:
            self.engine = Engine(precision)

        for modality, layer_count in frozen_layer_counts.items():  # images come first, and cost the most to recompute
            tower, (keys, source) = towers[modality], inputs[modality]
            cache = open_feature_cache(context, self.engine, modality, tower, layer_count)
            is_cached, _ = cache.find_rows(keys)
            missing_indices = np.flatnonzero(~is_cached)
            missing_bytes = len(missing_indices) * row_bytes[modality]
            if self.required_bytes + missing_bytes > budget_bytes:
                logger.info(
                    f"The {modality} tower's frozen layers run at every step: caching them takes "
                    f"{format_size(missing_bytes)}, and resources.cache_gib leaves "
                    f"{format_size(budget_bytes - self.required_bytes)}"
                )
                continue
            self.required_bytes += missing_bytes
            flops_per_row = tower.estimate_flops(layer_count)
            self.tasks[modality] = EncodingTask(
                modality, keys, source, missing_indices, cache, flops_per_row, layer_count
            )

    @property
    def flops(self) -> float:
        """The cost of `fill_caches`."""
        return compute_total_flops(list(self.tasks.values()), self.engine)

    def fill_caches(self) -> None:
        """Compute and store the missing activations."""
        tasks = list(self.tasks.values())
        fill_feature_caches(self._context, "Caching frozen layers", self._base_model, self.engine, tasks)

    def create_loader(self, split: Dataset) -> SplitLoader:
        """Return a loader for `split` that reads activations for the cached modalities, and raw inputs otherwise."""
        sources = []
        for modality in MODALITIES:
            keys, source = split.get_tower_inputs(self._spec.get_tower(modality))
            if modality in self.tasks:
                source = InputSource(self.tasks[modality].cache.require_rows(keys), is_cached=True)
            sources.append(source)
        return SplitLoader(split.build_pair_index(), *sources)


def _compute_budget_bytes(context: JobContext) -> float:
    """Return `resources.cache_gib` in bytes, or its default, limited to the workspace's free space."""
    requested_gib, free_bytes = context.settings.resources.cache_gib, get_free_bytes(context.workspace.root)
    if free_bytes is None:  # an object store has no limit
        return (_DEFAULT_S3_CACHE_GIB if requested_gib is None else requested_gib) * 2**30
    if requested_gib is None:
        return free_bytes * _DEFAULT_FREE_DISK_FRACTION
    return min(free_bytes, requested_gib * 2**30)
