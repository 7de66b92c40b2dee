"""Retrieval by class: classification, a cross-modal triplet loss, and mutual learning between two graphs."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crossray.methods.contrastive import compute_contrastive_loss, compute_symmetric_info_nce
from crossray.methods.method import Batch, Method
from crossray.methods.samplers import ClassGroupedSampler
from crossray.model.dual_encoder import DualEncoder
from crossray.settings import setting, validate_settings

_NODE_DIM = 128
_GRAPH_SCALE = 1 / 0.07  # the inverse of HKD's temperature
_CLASSIFIER_SCALE = 16  # unscaled, the logits of a unit vector are too small to be learned in a short run
_GRAPH_RAMP_FRACTION = 0.2  # the graph loss ramps up over this fraction of the run, because early graphs are noise


class Mutual(Method):
    """Classification, a cross-modal triplet loss by class, and mutual learning between an image and a text graph.

    Each image `a[i]` is paired with one random caption `b[i]`. With Euclidean distances `d`, a random item `p` of the
    class of `i`, and the items `j` of other classes:

        classification = cross_entropy(classifier(a), labels) + cross_entropy(classifier(b), labels)
        triplet        = mean_i (max(0, picture_margin + d(a[i], b[p]) - min_j d(a[i], b[j]))
                                 + max(0, text_margin + d(a[p], b[i]) - min_j d(a[j], b[i])))
        vertices       = InfoNCE between the image and text embeddings, summed over both directions
        graph          = the same between the outputs of one `GraphLayer` per modality
        loss           = classification + triplet + graph_weight * (vertices + ramp * graph)

    Each graph connects an item to the items with the most similar class predictions. `ramp` rises from 0 to 1 over the
    first fifth of the run. The first two terms pull a class together, and `vertices` keeps its items distinguishable.

    Source: a patent, which gives the first two terms and the graphs' vertices, but no graph loss and no numeric value.
    The graph loss is Crossray's in-batch version of HKD, "Distilling Holistic Knowledge with Graph Neural Networks"
    (ICCV 2021).
    """

    @dataclass(frozen=True)
    class Settings:
        """The `methods.mutual` section of a job file."""

        picture_margin: float = setting(0.3, "The triplet margin for image anchors, in Euclidean distance.", minimum=0)
        text_margin: float = setting(0.3, "The triplet margin for text anchors, in Euclidean distance.", minimum=0)
        graph_weight: float = setting(3.0, "The weight of the mutual-learning loss.", minimum=0)
        neighbours: int = setting(8, "The number of neighbors of each item in the graphs, including itself.", minimum=1)
        per_class: int = setting(4, "The number of items of one class that the sampler keeps together.", minimum=1)

        def __post_init__(self) -> None:
            validate_settings(self, "methods.mutual")

    needs_labels = True

    def __init__(self, settings: Settings, model: DualEncoder, classes: int) -> None:
        """Create the shared classifier with `classes` outputs, and a graph layer for each modality."""
        super().__init__(settings, model, classes)
        embedding_dim = model.text.spec.embedding_dim
        self.classifier = nn.Linear(embedding_dim, classes)
        self.image_graph, self.text_graph = GraphLayer(embedding_dim), GraphLayer(embedding_dim)

    @classmethod
    def sampler(cls, settings: Settings) -> ClassGroupedSampler:
        """Return a sampler that keeps items of one class together, so that the triplet loss has positives."""
        return ClassGroupedSampler(settings.per_class)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return the "loss" of `batch`, and its classification, triplet and two contrastive terms.

        "vertices" is InfoNCE between the image and text embeddings, and "graph" is the same after a graph convolution.
        """
        settings, labels = self.settings, batch.labels
        captions = sample_columns(batch.positive, batch.random)
        images, texts = batch.pictures.vectors, batch.texts.vectors[captions]  # [P, D]
        image_logits = self.classifier(_CLASSIFIER_SCALE * images)
        text_logits = self.classifier(_CLASSIFIER_SCALE * texts)
        classification = F.cross_entropy(image_logits, labels) + F.cross_entropy(text_logits, labels)

        same_class = labels[:, None] == labels
        negative = ~same_class & batch.negative[:, captions]  # items of different classes can share a caption
        positives = sample_columns(same_class, batch.random)
        triplet = compute_class_triplet_loss(
            images, texts, negative, positives, settings.picture_margin, settings.text_margin
        )

        same_item = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
        image_nodes = self.image_graph(images, build_neighbor_graph(image_logits, settings.neighbours))
        text_nodes = self.text_graph(texts, build_neighbor_graph(text_logits, settings.neighbours))
        node_logits = _GRAPH_SCALE * image_nodes @ text_nodes.T
        graph = 2 * compute_symmetric_info_nce(node_logits, same_item, ~negative & ~same_item)
        vertices = 2 * compute_contrastive_loss(batch)

        ramp = min(1, batch.progress / _GRAPH_RAMP_FRACTION)
        loss = classification + triplet + settings.graph_weight * (vertices + ramp * graph)
        terms = {"classification": classification, "triplet": triplet, "vertices": vertices, "graph": graph}
        return {"loss": loss, **terms}


def sample_columns(allowed: Tensor, generator: torch.Generator) -> Tensor:
    """Return for each row of the mask `allowed` [N, M] the index of one true column, chosen uniformly at random."""
    priorities = torch.rand(allowed.shape, generator=generator).to(allowed.device) + 1
    return priorities.where(allowed, 0).argmax(1)


def compute_class_triplet_loss(
    images: Tensor, texts: Tensor, negative: Tensor, positives: Tensor, image_margin: float, text_margin: float
) -> Tensor:
    """Return the triplet loss of each item against its nearest negative, summed over both directions.

    Args:
        images, texts: [N, D] The unit-length embeddings of N items.
        negative: [N, N] True where an image and a text are of different classes.
        positives: [N] For each item, the index of an item of the same class.
        image_margin, text_margin: The margins for image and text anchors, in Euclidean distance.
    """
    # The clamp avoids the infinite gradient of the square root at 0.
    distances = (2 - 2 * images @ texts.T).clamp(min=1e-12).sqrt()
    negative_distances = distances.masked_fill(~negative, torch.inf)
    anchors = torch.arange(len(positives), device=positives.device)
    image_losses = (image_margin + distances[anchors, positives] - negative_distances.amin(1)).relu()
    text_losses = (text_margin + distances[positives, anchors] - negative_distances.amin(0)).relu()
    return (image_losses + text_losses).mean()


@torch.no_grad()
def build_neighbor_graph(logits: Tensor, neighbor_count: int) -> Tensor:
    """Return the [N, N] adjacency matrix of a nearest-neighbor graph over the class `logits` of N items.

    Each item is connected to the `neighbor_count` items with the most similar predictions, including itself. The
    matrix `A` is then made symmetric and normalized by its degrees `D` as `D^-1/2 A D^-1/2`.
    """
    predictions = F.normalize(logits.softmax(1), dim=1)
    similarities = (predictions @ predictions.T).fill_diagonal_(2)  # above any cosine, so an item selects itself
    neighbors = similarities.topk(min(neighbor_count, len(logits))).indices
    adjacency = torch.zeros_like(similarities).scatter_(1, neighbors, 1)
    adjacency = adjacency.maximum(adjacency.T)
    degree_scale = adjacency.sum(1).rsqrt()
    return degree_scale[:, None] * adjacency * degree_scale


class GraphLayer(nn.Module):
    """A one-hop topology-adaptive graph convolution (TAGConv) over unit-length node attributes."""

    def __init__(self, embedding_dim: int) -> None:
        """Create the input projection from `embedding_dim`, and the projections for a node and for its neighbors."""
        super().__init__()
        self.attribute_projection = nn.Linear(embedding_dim, _NODE_DIM)
        self.self_projection = nn.Linear(_NODE_DIM, _NODE_DIM, bias=False)
        self.neighbor_projection = nn.Linear(_NODE_DIM, _NODE_DIM, bias=False)

    def forward(self, embeddings: Tensor, adjacency: Tensor) -> Tensor:
        """Return unit-length node features from `embeddings` [N, D] and the normalized `adjacency` matrix [N, N]."""
        nodes = F.normalize(self.attribute_projection(embeddings), dim=1)
        return F.normalize(self.self_projection(nodes) + self.neighbor_projection(adjacency @ nodes), dim=1)
