"""Random batches, and the building blocks of the plain-Python reference losses that the methods are tested against."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from hypothesis import strategies as st
from torch import Tensor
from torch.nn import functional as F

from crossray.methods.method import Batch, Method
from crossray.model.dual_encoder import DualEncoder
from crossray.model.towers.batch import TowerOutput, build_attention_mask

SEEDS = st.integers(0, 9999)
IMAGE_COUNT, TEXT_COUNT, CLASS_COUNT = 5, 7, 3
EMBEDDING_DIM, TOKEN_DIM = 32, 6

# The score of one positive pair, and the scores of all negatives of its anchor.
AnchorScores = tuple[float, list[float]]


def build_method(method_class: type[Method], model: DualEncoder, **settings: Any) -> Method:
    """Create a method with `settings`, after removing any reranker that an earlier method added to `model`."""
    model.remove_reranker()
    return method_class(method_class.Settings(**settings), model, CLASS_COUNT)


def build_random_batch(seed: int, image_count: int = IMAGE_COUNT, text_count: int = TEXT_COUNT) -> Batch:
    """Return a batch of random features, in which text `j` is a caption of image `j % image_count`.

    About 10% of the other pairs are positive too, and 15% of the rest are ignored. `compute_related_mask` covers only
    the first rule.
    """
    torch.manual_seed(seed)
    image_ids, text_ids = torch.arange(image_count), torch.arange(text_count)
    positive = (text_ids % image_count == image_ids[:, None]) | (torch.rand(image_count, text_count) < 0.1)
    return Batch(
        pictures=_build_random_output(image_count, max_token_count=4),
        texts=_build_random_output(text_count, max_token_count=3),
        positive=positive,
        ignore=~positive & (torch.rand(image_count, text_count) < 0.15),
        labels=torch.randint(CLASS_COUNT, (image_count,)),
        picture_ids=image_ids,
        text_ids=text_ids,
        related=lambda images, texts: images[:, None] == texts % image_count,
        random=torch.Generator().manual_seed(seed),
        progress=1.0,
        keys=(_sample_unit_vectors(image_count), _sample_unit_vectors(text_count)),
    )


def _build_random_output(row_count: int, max_token_count: int) -> TowerOutput:
    mask = build_attention_mask(torch.randint(1, max_token_count + 1, (row_count,)), max_token_count)
    return TowerOutput(_sample_unit_vectors(row_count), torch.randn(row_count, max_token_count, TOKEN_DIM), mask)


def _sample_unit_vectors(row_count: int) -> Tensor:
    return F.normalize(torch.randn(row_count, EMBEDDING_DIM))


def get_unpadded_tokens(output: TowerOutput, row: int) -> Tensor:
    """Return the token features of one `row` of `output`, without its padding."""
    return output.tokens[row][output.mask[row]]


def list_anchor_scores(scores: Tensor, batch: Batch) -> list[list[AnchorScores]]:
    """Split `scores` [P, C] into one entry per positive pair, first with image anchors and then with text anchors."""
    directions = [(scores, batch.positive, batch.negative), (scores.T, batch.positive.T, batch.negative.T)]
    return [
        [
            (positive_score, row[negative].tolist())
            for row, positive, negative in zip(*direction, strict=True)
            for positive_score in row[positive].tolist()
        ]
        for direction in directions
    ]


def compute_mean(values: Iterable) -> Any:
    """Return the mean of `values`, which can be numbers or tensors."""
    values = list(values)
    return sum(values) / len(values)


def compute_cross_entropy(positive_logit: float, other_logits: Iterable[float]) -> float:
    """Return the negative log-probability of `positive_logit` in a softmax over it and `other_logits`."""
    return -math.log(math.exp(positive_logit) / (math.exp(positive_logit) + sum(map(math.exp, other_logits))))
