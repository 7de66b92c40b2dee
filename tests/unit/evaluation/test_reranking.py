"""A trained reranker, from tuning its interpolation weight to using it in a search."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from crossray.evaluation.reranking import INTERPOLATION_WEIGHTS, RerankingEvaluator
from crossray.index.query import SearchOptions
from crossray.index.search import LocalShardSet, SearchIndex
from crossray.model.serialization import load_model, load_reranker, save_model
from crossray.model.spec import ModelSpec
from crossray.training.validation import tune_reranker_weight
from helpers.stages import (
    build_split_loader,
    build_trainer,
    embed_locally,
    iterate_batches,
    prepare_rows,
    publish_index,
    search_queries,
)
from helpers.synthetic_data import generate_bar_rows


class RerankingModel(NamedTuple):
    directory: Path
    validation_report: dict


@pytest.fixture(scope="module", params=["late", "graph"])
def reranking_model(request, base_model, dataset, tmp_path_factory):
    """Train and save a model with each method that has a reranker."""
    loader = build_split_loader(base_model, dataset.select_training_items())
    trainer = build_trainer(base_model, loader, method=request.param, epochs=2)
    for batch in iterate_batches(trainer, loader):
        trainer.run_step(batch)
    report = tune_reranker_weight(trainer, build_split_loader(base_model, dataset.select_split("validation")))
    directory = tmp_path_factory.mktemp("model")
    save_model(trainer.model, directory)
    return RerankingModel(directory, report)


def test_tuned_weight_is_saved_and_is_no_worse_than_no_reranking(reranking_model):
    report = reranking_model.validation_report
    assert report["mean_recall"] >= report["without_reranking"]["mean_recall"]
    assert report["mix"] in INTERPOLATION_WEIGHTS
    assert load_model(reranking_model.directory).reranker_spec.interpolation_weight == report["mix"]


@pytest.mark.parametrize("shard_vectors", [1000, 20])
def test_evaluated_hits_match_search_results(reranking_model, tmp_path, shard_vectors):
    spec, reranker = ModelSpec.from_directory(reranking_model.directory), load_reranker(reranking_model.directory)
    spec = replace(spec, reranker=replace(spec.reranker, interpolation_weight=0.9, candidate_count=12))
    dataset = prepare_rows(tmp_path, generate_bar_rows(1))
    item_ids = dataset.items["id"].to_pylist()
    embeddings = embed_locally(reranking_model.directory, dataset)
    images, texts = embeddings.images.read_output(), embeddings.texts.read_output()
    snapshot = publish_index(tmp_path / "index", embeddings, shard_vectors=shard_vectors)
    index = SearchIndex(LocalShardSet(snapshot, tmp_path / "tombstones"), spec, reranker)
    evaluator = RerankingEvaluator(dataset.build_pair_index(), images, texts, reranker)
    metrics = evaluator.compute_metrics(spec.reranker)

    for query_modality, target, queries, item_indices, expected in (
        ("image", "text", images, range(len(dataset)), metrics.image_to_text),
        ("text", "image", texts, dataset.captions.item_indices, metrics.text_to_image),
    ):
        results = search_queries(index, query_modality, queries, [SearchOptions(target, 10)] * len(item_indices))
        search_hits = [
            [item_ids[item_index] in [hit["id"] for hit in hits[:k]] for k in (1, 5, 10)]
            for item_index, hits in zip(item_indices, results, strict=True)
        ]
        np.testing.assert_array_equal(search_hits, expected.hits)

    metrics_without_reranking = evaluator.compute_metrics(replace(spec.reranker, interpolation_weight=0))
    assert metrics.to_report() != metrics_without_reranking.to_report()
    options = [SearchOptions("text", 10)]
    results_by_item_id = search_queries(index, *index.get_item_embedding(item_ids[3]), options)
    assert results_by_item_id == search_queries(index, "image", embeddings.images.read_output(np.array([3])), options)


def test_fine_tuning_again_discards_the_reranker(reranking_model, dataset):
    loader = build_split_loader(reranking_model.directory, dataset.select_training_items())
    assert build_trainer(reranking_model.directory, loader).model.text.token_head is None
