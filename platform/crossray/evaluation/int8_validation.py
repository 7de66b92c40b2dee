"""Builds int8 graphs, and validates their accuracy against full precision on a sample of the user's data.

A driver imports this module to plan the validation and a worker runs it, so torch is imported only inside functions.
"""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from crossray.data.dataset import Dataset
from crossray.errors import GoldenVectorError
from crossray.inference.engine import Engine, parse_graph_layer_count
from crossray.modality import MODALITIES, Modality, deserialize_modality_keys, serialize_modality_keys
from crossray.model.spec import ModelSpec, Precision
from crossray.serialization import RecordSerializer
from crossray.storage import StoragePath, is_complete, stage_directory, write_directory

if TYPE_CHECKING:
    from crossray.inference.encoder import Encoder

MIN_MEAN_COSINE = 0.99  # between each tower's int8 and full-precision embeddings
MAX_RECALL_LOSS = 0.5  # in percentage points of mean recall
MIN_RECALL_PAIRS = 64  # with fewer image-text pairs, recall is not compared
# A few hundred pairs measure the recall loss only to about half a point, so a failure is retested on a larger sample.
RECALL_SAMPLE_SIZES = (256, 1024)

# The inputs for calibration and for the cosine comparison are disjoint.
_CALIBRATION_COUNTS: dict[Modality, int] = {"image": 24, "text": 64}
_COMPARISON_COUNTS: dict[Modality, int] = {"image": 32, "text": 64}
MIN_INPUT_COUNTS = {modality: _CALIBRATION_COUNTS[modality] + _COMPARISON_COUNTS[modality] for modality in MODALITIES}


@dataclass(frozen=True)
class Int8ValidationResult:
    """The outcome of an `Int8Validation`."""

    graphs: dict[Modality, str]  # the name of each graph, or empty if the validation failed
    cosine: float  # the lower of the towers' mean cosines to full precision
    recall_change: float | None = None  # int8 minus full precision, or None if recall was not compared

    def __str__(self) -> str:
        recall = "" if self.recall_change is None else f", mean recall {self.recall_change:+.2f}"
        return f"against full precision: mean cosine {self.cosine:.4f}{recall}"


class _GraphNamesSerializer:
    """Serializes graph names under the stored name of each modality."""

    def serialize(self, graph_names: dict[Modality, str]) -> dict[str, Any]:
        """Return `graph_names`, the directory names of int8 models, keyed by "picture" and "text" for storage."""
        return serialize_modality_keys(graph_names)

    def deserialize(self, content: Mapping[str, Any]) -> dict[Modality, str]:
        """Return the int8 models' directory names in `content`, with the stored keys converted to modalities."""
        return deserialize_modality_keys(content)


INT8_RESULT_SERIALIZER = RecordSerializer(
    Int8ValidationResult, graphs=("graphs", _GraphNamesSerializer()), cosine="cosine", recall_change="recall_change"
)


@dataclass(frozen=True)
class Int8Validation:
    """A picklable task that builds a model's missing int8 graphs and compares them with full precision.

    Attributes:
        model_directory: The saved model.
        precision: The full precision to compare with, which also runs everything outside the graphs.
        dataset: The items to calibrate and compare on. Each tower needs `MIN_INPUT_COUNTS` unique inputs.
        graphs: The directory of each graph to validate, whether or not it exists yet.
        recall_sample_sizes: The numbers of pairs to compare recall on, tried in order until one passes. If this is
            empty, only the cosine is checked.
    """

    model_directory: StoragePath
    precision: Precision
    dataset: Dataset
    graphs: Mapping[Modality, StoragePath]
    recall_sample_sizes: tuple[int, ...]

    def run(self) -> Int8ValidationResult:
        """Build the missing int8 graphs, compare all graphs with full precision, and return the result.

        An int8 graph is a tower's lower layers, quantized and saved as an OpenVINO model in a directory. New graphs are
        kept only if the comparison passes.
        """
        with tempfile.TemporaryDirectory(prefix="crossray-") as temporary_directory:
            new_graphs = {
                modality: Path(temporary_directory, graph.name)
                for modality, graph in self.graphs.items()
                if not is_complete(graph)
            }
            for modality, graph_directory in new_graphs.items():
                self._build_graph(modality, graph_directory)
            try:
                result = self._compare_with_full_precision(Engine(self.precision, {**self.graphs, **new_graphs}))
            except GoldenVectorError as error:
                return Int8ValidationResult({}, error.cosine)
            if result.graphs:
                for modality, graph_directory in new_graphs.items():
                    _publish_graph(graph_directory, self.graphs[modality])
        return result

    def _build_graph(self, modality: Modality, graph_directory: Path) -> None:
        """Quantize the lower layers of the `modality` tower to an int8 OpenVINO model in a new `graph_directory`."""
        from crossray.inference.int8 import build_int8_graph
        from crossray.model.serialization import load_tower

        graph_directory.mkdir()
        tower = load_tower(self.model_directory, modality)
        calibration_rows = self._sample_rows(modality, 0, _CALIBRATION_COUNTS[modality])
        build_int8_graph(tower, parse_graph_layer_count(graph_directory), calibration_rows, graph_directory)

    def _sample_rows(self, modality: Modality, start: int, count: int) -> list[bytes]:
        """Return `count` preprocessed inputs of `modality`, from index `start` of a fixed random permutation."""
        tower = ModelSpec.from_directory(self.model_directory).get_tower(modality)
        keys, source = self.dataset.get_tower_inputs(tower)
        permutation = np.random.default_rng(0).permutation(len(keys))
        return source.read_rows(np.roll(permutation, -start)[:count])

    def _compare_with_full_precision(self, int8_engine: Engine) -> Int8ValidationResult:
        """Compare the embeddings of `int8_engine` with full precision by cosine and, if that passes, by recall.

        The result's `graphs` is empty if either comparison fails.
        """
        from crossray.inference.encoder import Encoder

        reference_encoder = Encoder(self.model_directory, "cpu", self.precision)
        int8_encoder = Encoder.from_engine(self.model_directory, int8_engine)
        mean_cosines = []
        for modality in int8_engine.graphs:
            rows = self._sample_rows(modality, _CALIBRATION_COUNTS[modality], _COMPARISON_COUNTS[modality])
            reference_vectors = reference_encoder.encode_rows(modality, rows).vectors
            int8_vectors = int8_encoder.encode_rows(modality, rows).vectors
            mean_cosines.append(float((reference_vectors * int8_vectors).sum(1).mean()))
        cosine = min(mean_cosines)
        if not cosine >= MIN_MEAN_COSINE:  # also true for NaN
            return Int8ValidationResult({}, cosine)
        recall_change = self._measure_recall_change(reference_encoder, int8_encoder)
        has_passed = (recall_change or 0) >= -MAX_RECALL_LOSS
        return Int8ValidationResult(int8_engine.graph_names if has_passed else {}, cosine, recall_change)

    def _measure_recall_change(self, reference_encoder: Encoder, int8_encoder: Encoder) -> float | None:
        """Return the mean recall of `int8_encoder` minus that of `reference_encoder`, in percentage points.

        Each of `recall_sample_sizes` is tried until the loss is within `MAX_RECALL_LOSS` or the sample is the entire
        dataset. Return None if `recall_sample_sizes` is empty.
        """
        paired_items = self.dataset.select_paired_items()
        recall_change = None
        for sample_size in self.recall_sample_sizes:
            sample = paired_items.sample_items(sample_size)
            reference_recall = _measure_mean_recall(reference_encoder, sample)
            recall_change = _measure_mean_recall(int8_encoder, sample) - reference_recall
            if recall_change >= -MAX_RECALL_LOSS or len(paired_items) <= sample_size:
                break
        return recall_change


def _measure_mean_recall(encoder: Encoder, items: Dataset) -> float:
    """Embed all images and captions of `items` with `encoder`, and return their mean recall in percent."""
    from crossray.evaluation.metrics import compute_retrieval_metrics

    vectors = {}
    for modality in MODALITIES:
        keys, source = items.get_tower_inputs(encoder.spec.get_tower(modality))
        vectors[modality] = encoder.encode_rows(modality, source.read_rows(np.arange(len(keys)))).vectors
    metrics = compute_retrieval_metrics(items.build_pair_index(), vectors["image"], vectors["text"])
    return float(metrics.to_report()["mean_recall"])


def _publish_graph(local_directory: Path, destination: StoragePath) -> None:
    """Copy the int8 OpenVINO model in `local_directory` to `destination`, atomically."""
    with stage_directory(destination) as staging_directory, write_directory(staging_directory) as upload_directory:
        shutil.copytree(local_directory, upload_directory, dirs_exist_ok=True)
