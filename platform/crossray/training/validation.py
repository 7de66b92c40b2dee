"""Evaluates the model that is being trained on the validation sample."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from crossray.evaluation.metrics import compute_retrieval_metrics
from crossray.evaluation.reranking import INTERPOLATION_WEIGHTS, RerankingEvaluator
from crossray.inference.encoder import choose_batch_size, concatenate_outputs
from crossray.modality import MODALITIES, Modality
from crossray.model.inputs import InputSource
from crossray.model.towers.base import use_eval_mode
from crossray.model.towers.batch import TowerOutput
from crossray.training.batch_sampler import select_local_rows
from crossray.training.data_loading import SplitLoader, collate_rows
from crossray.training.distributed import all_gather_rows, get_rank, get_world_size
from crossray.training.trainer import Trainer


def validate_model(trainer: Trainer, loader: SplitLoader) -> dict[str, Any]:
    """Return the retrieval metrics of the trainer's model on the split of `loader`, without reranking.

    Every rank must call this function. Each embeds its part of the split, and all return the same report.
    """
    image_vectors = _embed_across_ranks(trainer, "image", loader.images)
    text_vectors = _embed_across_ranks(trainer, "text", loader.texts)
    return compute_retrieval_metrics(loader.pairs, image_vectors, text_vectors).to_report()


def tune_reranker_weight(trainer: Trainer, loader: SplitLoader) -> dict[str, Any]:
    """Set the reranker's interpolation weight to the one with the best mean recall on the split of `loader`.

    The best weight can be 0, which disables reranking. This function uses no collectives, so one rank can call it.

    Returns:
        The metrics at the chosen weight, with that weight as "mix" and the metrics at 0 as "without_reranking".
    """
    model = trainer.model
    assert model.reranker and model.reranker_spec
    images, texts = (
        concatenate_outputs(
            _encode_rows(trainer, modality, source, np.arange(len(source.blobs))), model.text.spec.embedding_dim
        )
        for modality, source in zip(MODALITIES, loader.sources, strict=True)
    )
    evaluator = RerankingEvaluator(loader.pairs, images, texts, model.reranker)
    reports = {
        weight: evaluator.compute_metrics(replace(model.reranker_spec, interpolation_weight=weight)).to_report()
        for weight in INTERPOLATION_WEIGHTS
    }
    best_weight = max(reports, key=lambda weight: reports[weight]["mean_recall"])
    model.reranker_spec = replace(model.reranker_spec, interpolation_weight=best_weight)
    return {**reports[best_weight], "mix": best_weight, "without_reranking": reports[0]}


def _embed_across_ranks(trainer: Trainer, modality: Modality, source: InputSource) -> np.ndarray:
    """Return the embeddings of all rows of `source`, of which this rank computes only its own part."""
    row_count = len(source.blobs)
    local_rows = select_local_rows(np.arange(row_count), get_rank(), get_world_size())
    local_vectors = torch.cat([output.vectors for output in _encode_rows(trainer, modality, source, local_rows)])
    return all_gather_rows(local_vectors, row_count).cpu().numpy()


@torch.no_grad()
def _encode_rows(trainer: Trainer, modality: Modality, source: InputSource, rows: np.ndarray) -> list[TowerOutput]:
    """Run the `modality` tower in eval mode on the row indices `rows` of `source`, and return each batch's output."""
    tower = trainer.model.get_tower(modality)
    batch_size = choose_batch_size(tower, trainer.device)
    with use_eval_mode(tower), trainer.autocast():
        return [
            tower(collate_rows(trainer, modality, source, source.read_rows(rows[start : start + batch_size])))
            for start in range(0, len(rows), batch_size)
        ]
