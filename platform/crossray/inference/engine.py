"""Engines: the precision and the optional int8 graphs with which a model is run, and the rules for choosing them.

Importing this module does not import torch. The choices that depend on a job's size or on a cluster are made in
`crossray_jobs.pipelines.engine_selection`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from crossray.modality import Modality
from crossray.model.spec import UNMASKED_FAMILIES, Precision, TowerSpec
from crossray.storage import StoragePath, is_complete

if TYPE_CHECKING:
    import torch

    from crossray.workspace import Workspace

# Keeps a GPU busy: while it computes one call's batch, a second call is collated and a third is stored.
CONCURRENT_CALLS_PER_GPU = 3
# If training froze at least this fraction of a tower's layers, inference quantizes exactly those layers.
_MIN_FROZEN_FRACTION = 0.75


@dataclass(frozen=True)
class Engine:
    """The numerics that compute a model's embeddings. Its string form is "int8", "bf16" or "fp32".

    Attributes:
        precision: The dtype of everything that runs in torch.
        graphs: For each tower whose lower layers run in int8, the directory of its graph. The directory's name is the
            result of `compute_graph_key`, a hyphen, and a build id. An engine with graphs runs on CPUs only.
    """

    precision: Precision
    graphs: Mapping[Modality, StoragePath] = field(default_factory=dict)

    @classmethod
    def from_graph_names(
        cls, workspace: Workspace, precision: Precision, graph_names: Mapping[Modality, str]
    ) -> Engine:
        """Return the engine with `precision` and the int8 OpenVINO models that `graph_names` names in `workspace`.

        The models' directories are locked against garbage collection.
        """
        graphs = {modality: workspace.lock_engine_directory(name) for modality, name in graph_names.items()}
        return cls(precision, graphs)

    def __str__(self) -> str:
        """Return "int8" if any tower runs on a quantized OpenVINO model, and otherwise the torch precision."""
        return "int8" if self.graphs else self.precision

    @property
    def is_complete(self) -> bool:
        """Whether the directories of all the engine's int8 OpenVINO models exist and were fully written."""
        return all(map(is_complete, self.graphs.values()))

    @property
    def graph_names(self) -> dict[Modality, str]:
        """The directory name of each modality's int8 OpenVINO model, which identifies it within a workspace."""
        return {modality: graph.name for modality, graph in self.graphs.items()}

    def compute_cache_key(self, modality: Modality, tower: TowerSpec, layer_count: int | None = None) -> str:
        """Return the cache name for the output of the `modality` `tower` at this precision and int8 quantization.

        The cache holds the hidden states after `layer_count` layers, or if that is None, the embeddings.
        """
        graph = self.graphs.get(modality)
        return tower.compute_cache_key(f"{self.precision}+{graph.name}" if graph else self.precision, layer_count)


def choose_local_engine(served_engine: Engine | None, device: torch.device, precision: Precision | None) -> Engine:
    """Return the engine (precision and any int8 models) with which to run a model on `device` in this process.

    An explicit `precision` takes precedence. Otherwise, if `served_engine` (that of the model's index, if it has one)
    is int8 and `device` can run it, it is chosen, so that the embeddings match the index. In all other cases the result
    is the fastest floating-point precision for `device`.
    """
    from crossray.inference.int8 import is_int8_supported
    from crossray.model.device import choose_precision

    if precision:
        return Engine(precision)
    if served_engine and served_engine.graphs and device.type == "cpu" and is_int8_supported():
        return served_engine
    return Engine(choose_precision(device))


def choose_int8_layer_count(tower: TowerSpec) -> int:
    """Return how many of the lower layers of `tower` to quantize for inference, or 0 if it does not support int8.

    If fine-tuning froze most of the layers, exactly those are quantized, so that inference reuses the graph and the
    cached hidden states from training. Otherwise it is every layer that computes all positions.
    """
    if tower.family not in UNMASKED_FAMILIES:
        return 0
    if tower.frozen_layer_count >= _MIN_FROZEN_FRACTION * tower.layer_count:
        return tower.frozen_layer_count
    return tower.layer_count - UNMASKED_FAMILIES[tower.family]


def compute_graph_key(tower: TowerSpec, layer_count: int) -> str | None:
    """Return the directory name prefix for int8 OpenVINO models of the first `layer_count` layers of `tower`.

    The prefix is `layer_count` and a hash of those layers' weights. Return None if `layer_count` is 0 or `tower` does
    not support int8.
    """
    if not layer_count or tower.family not in UNMASKED_FAMILIES:
        return None
    return f"{layer_count}-{tower.compute_cache_key('int8', layer_count).removeprefix('hidden-')}"


def parse_graph_layer_count(graph_directory: StoragePath) -> int:
    """Return how many layers the int8 model in `graph_directory` replaces, which starts the directory's name."""
    return int(graph_directory.name.partition("-")[0])
