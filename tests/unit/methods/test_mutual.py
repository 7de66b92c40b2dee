import math

import pytest
import torch
from hypothesis import given, settings
from torch.nn import functional as F

from crossray.errors import UserError
from crossray.methods.contrastive import Contrastive
from crossray.methods.mutual import Mutual, sample_columns
from crossray_jobs import train_model
from helpers import synthetic_data
from helpers.loss_references import (
    IMAGE_COUNT,
    SEEDS,
    build_method,
    build_random_batch,
    compute_cross_entropy,
    compute_mean,
)
from helpers.stages import build_split_loader, build_trainer, iterate_batches, prepare_rows

ITEMS = range(IMAGE_COUNT)
CLASSIFIER_SCALE, GRAPH_TEMPERATURE = 16, 0.07


def compute_reference_triplet_loss(margin, anchors, targets, negative, positives):
    """Return the mean triplet loss of the embeddings `anchors` against `targets`, which are of the other modality."""
    losses = []
    for i in ITEMS:
        nearest = min((math.dist(anchors[i], targets[j]) for j in ITEMS if negative[i, j]), default=math.inf)
        losses.append(max(0, margin + math.dist(anchors[i], targets[positives[i]]) - nearest))
    return compute_mean(losses)


def compute_reference_nodes(classifier, layer, embeddings):
    """Return the output of the graph `layer` when each item selects itself and one neighbor."""
    predictions = [classifier(CLASSIFIER_SCALE * embedding).softmax(0) for embedding in embeddings]
    selected = [
        {i, max(set(ITEMS) - {i}, key=lambda j, i=i: F.cosine_similarity(predictions[i], predictions[j], 0))}
        for i in ITEMS
    ]
    neighbors = [[j for j in ITEMS if j in selected[i] or i in selected[j]] for i in ITEMS]
    nodes = F.normalize(layer.attribute_projection(embeddings))
    messages = [sum(nodes[j] / math.sqrt(len(neighbors[i]) * len(neighbors[j])) for j in neighbors[i]) for i in ITEMS]
    return F.normalize(layer.self_projection(nodes) + layer.neighbor_projection(torch.stack(messages)))


def compute_reference_node_loss(logits, negative):
    return compute_mean(
        compute_cross_entropy(logits[i, i], [logits[i, j] for j in ITEMS if negative[i, j]]) for i in ITEMS
    )


@settings(max_examples=10)
@given(SEEDS)
@torch.no_grad()
def test_mutual_loss_matches_reference(model, seed):
    batch, generator = build_random_batch(seed), torch.Generator().manual_seed(seed)
    method = build_method(Mutual, model, picture_margin=0.3, text_margin=0.5, neighbours=2, graph_weight=0.7)
    labels = batch.labels.tolist()
    captions = sample_columns(batch.positive, generator)
    positives = sample_columns(batch.labels[:, None] == batch.labels, generator)
    assert all(batch.positive[i, captions[i]] and labels[positives[i]] == labels[i] for i in ITEMS)
    images, texts = batch.pictures.vectors, batch.texts.vectors[captions]
    negative = torch.tensor(
        [[labels[i] != labels[j] and bool(batch.negative[i, captions[j]]) for j in ITEMS] for i in ITEMS]
    )

    classification = sum(
        compute_mean(-method.classifier(CLASSIFIER_SCALE * embeddings[i]).log_softmax(0)[labels[i]] for i in ITEMS)
        for embeddings in (images, texts)
    )
    triplet = compute_reference_triplet_loss(0.3, images, texts, negative, positives)
    triplet += compute_reference_triplet_loss(0.5, texts, images, negative.T, positives)
    image_nodes = compute_reference_nodes(method.classifier, method.image_graph, images)
    text_nodes = compute_reference_nodes(method.classifier, method.text_graph, texts)
    logits = image_nodes @ text_nodes.T / GRAPH_TEMPERATURE
    graph = compute_reference_node_loss(logits, negative) + compute_reference_node_loss(logits.T, negative.T)
    vertices = 2 * build_method(Contrastive, model)(batch)["loss"]  # test_contrastive.py checks this loss

    expected = classification + triplet + 0.7 * (vertices + graph)
    assert method(batch)["loss"].item() == pytest.approx(float(expected), abs=1e-4)


@pytest.fixture
def unlabeled_rows():
    return [{**row, "label": None} for row in synthetic_data.generate_bar_rows()]


def test_error_for_missing_labels_suggests_group_classes(base_model, unlabeled_rows, tmp_path):
    data = synthetic_data.write_parquet(tmp_path / "rows.parquet", unlabeled_rows)
    with pytest.raises(UserError, match=r"--set training\.classes=group"):
        train_model(data, name="unlabeled", base=str(base_model), method="mutual")


def test_group_classes_train_without_labels(base_model, unlabeled_rows, tmp_path):
    split = prepare_rows(tmp_path, unlabeled_rows).select_training_items()
    loader = build_split_loader(base_model, split)
    trainer = build_trainer(base_model, loader, method="mutual", classes="group")
    assert len(set(trainer.batch_sampler.labels)) == len(split)
    assert math.isfinite(trainer.run_step(next(iterate_batches(trainer, loader)))["loss"])
