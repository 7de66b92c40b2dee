"""Contrastive learning with momentum encoders and queues of negatives (BriVL)."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crossray.methods.contrastive import DEFAULT_SCALE, MASKED_LOGIT
from crossray.methods.method import Batch, Method, MomentumKeys
from crossray.model.dual_encoder import DualEncoder
from crossray.model.heads import MlpHead
from crossray.model.towers.base import use_eval_mode
from crossray.model.towers.batch import TowerInputs
from crossray.settings import setting, validate_settings

# The maximum number of images or texts in one forward pass of the momentum encoders.
_CPU_MICRO_BATCH_SIZE = 64
_GPU_MICRO_BATCH_SIZE = 512
_EMPTY_SLOT_ID = -1


class Momentum(Method):
    """InfoNCE against queues of keys that momentum encoders computed in recent steps.

    The momentum encoders are the towers with an exponential moving average (EMA) of the trained weights. For a query
    `q` from the trained (online) towers, its positive key `k`, and the keys `n` in the other modality's queue:

        ema_weights = momentum * ema_weights + (1 - momentum) * weights
        L           = -log(exp(scale * q.k) / (exp(scale * q.k) + sum_n exp(scale * q.n)))

    The loss is the mean of `L` over the positive pairs with image queries, plus the same with text queries. Queued
    keys that belong to the query's own item or group are excluded. The queues give a small batch many negatives, at
    the cost of a second forward pass and slightly stale keys.

    Source: BriVL (arXiv 2103.06561) and its code; patent CN112990297A. Crossray's MLP heads are residual and start at
    zero. By default, the keys of the current batch are negatives too: if all negatives were stale, towers that still
    change quickly could recognize the positive key by its age.
    """

    @dataclass(frozen=True)
    class Settings:
        """The `methods.momentum` section of a job file."""

        # A fine-tuning run has too few steps for BriVL's momentum of 0.99.
        momentum: float = setting(
            0.9, "The decay per step of the moving average of the weights that the momentum encoders use.", minimum=0
        )
        scale: float = setting(
            DEFAULT_SCALE, "The inverse temperature, by which cosine similarities are multiplied.", minimum=0
        )
        queue_size: int = setting(
            256, "The number of keys in each queue. Keep it well below the number of training items.", minimum=1
        )
        mlp_width: int = setting(2048, "The hidden size of the MLP heads.", minimum=1)
        shared_mlp: bool = setting(False, "Whether both towers share one MLP head.")
        positive: Literal["momentum", "online"] = setting(
            "momentum", "Which towers compute the positive key: the `momentum` encoders or the trained `online` towers."
        )
        in_batch: bool = setting(True, "Whether the keys of the current batch are negatives too.")

        def __post_init__(self) -> None:
            validate_settings(self, "methods.momentum")

    def __init__(self, settings: Settings, model: DualEncoder, classes: int) -> None:
        """Add an MLP head to each tower of `model` that has none, and create the two empty queues."""
        super().__init__(settings, model, classes)
        embedding_dim = model.text.spec.embedding_dim
        for tower in (model.image, model.text):
            tower.mlp = tower.mlp or MlpHead(embedding_dim, settings.mlp_width)
        if settings.shared_mlp:
            model.text.mlp = model.image.mlp
        self.image_queue = KeyQueue(settings.queue_size, embedding_dim)
        self.text_queue = KeyQueue(settings.queue_size, embedding_dim)
        self.ema_weights = nn.ParameterList()

    def start(self, model: DualEncoder) -> None:
        """Initialize the EMA weights from the trainable weights of `model`. A frozen weight is its own average."""
        self.ema_weights.extend(
            nn.Parameter(parameter.detach().clone(), requires_grad=False)
            for parameter in _get_trainable_parameters(model).values()
        )

    def keys(self, model: DualEncoder, images: TowerInputs, texts: TowerInputs) -> MomentumKeys:
        """Update the EMA weights, and return the image and text embeddings (keys) that `model` computes with them.

        Dropout is disabled.
        """
        online_weights = _get_trainable_parameters(model)
        for ema_weight, online_weight in zip(self.ema_weights, online_weights.values(), strict=True):
            ema_weight.lerp_(online_weight, 1 - self.settings.momentum)
        ema_weights_by_name = dict(zip(online_weights, self.ema_weights, strict=True))

        micro_batch_size = _GPU_MICRO_BATCH_SIZE if images.values.is_cuda else _CPU_MICRO_BATCH_SIZE
        micro_batch_count = math.ceil(max(len(images.values), len(texts.values)) / micro_batch_size)
        micro_batches = zip(images.split_batch(micro_batch_count), texts.split_batch(micro_batch_count), strict=True)
        with use_eval_mode(model):
            # A shared MLP is one module with two names. With tie_weights=True, torch would replace its weights twice
            # and then fail to restore them.
            outputs = [
                torch.func.functional_call(model, ema_weights_by_name, micro_batch, tie_weights=False)
                for micro_batch in micro_batches
            ]
        image_keys = torch.cat([image_output.vectors for image_output, _ in outputs if image_output])
        text_keys = torch.cat([text_output.vectors for _, text_output in outputs if text_output])
        return image_keys, text_keys

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return the InfoNCE loss of `batch` against the queued negatives, and enqueue its momentum embeddings."""
        assert batch.keys
        images, texts = batch.pictures.vectors, batch.texts.vectors
        image_keys, text_keys = batch.keys
        scale, in_batch = self.settings.scale, self.settings.in_batch
        negative_images, negative_image_ids = self.image_queue.exchange_keys(image_keys, batch.picture_ids, in_batch)
        negative_texts, negative_text_ids = self.text_queue.exchange_keys(text_keys, batch.text_ids, in_batch)
        if self.settings.positive == "online":
            image_keys, text_keys = images, texts

        related = batch.related(
            torch.cat([batch.picture_ids, negative_image_ids]), torch.cat([batch.text_ids, negative_text_ids])
        )
        image_count, text_count = batch.positive.shape
        related_texts, related_images = related[:image_count, text_count:], related[image_count:, :text_count].T
        image_loss = compute_queue_loss(images, text_keys, batch.positive, negative_texts, related_texts, scale)
        text_loss = compute_queue_loss(texts, image_keys, batch.positive.T, negative_images, related_images, scale)
        return {"loss": image_loss + text_loss}


def compute_queue_loss(
    queries: Tensor, keys: Tensor, positive: Tensor, negative_keys: Tensor, related: Tensor, scale: float
) -> Tensor:
    """Return the mean cross-entropy of each positive (query, key) pair against `negative_keys`.

    Args:
        queries: [N, D] embeddings from the online towers.
        keys: [M, D] embeddings of the other modality.
        positive: [N, M] True for the positive pairs of `queries` and `keys`.
        negative_keys: [K, D] keys from the other modality's queue.
        related: [N, K] True where a queued key belongs to the query's item or group. Such a key is excluded.
        scale: The inverse temperature.
    """
    negative_logits = (scale * queries @ negative_keys.T).masked_fill(related, MASKED_LOGIT)
    return F.softplus(negative_logits.logsumexp(1, keepdim=True) - scale * queries @ keys.T)[positive].mean()


class KeyQueue(nn.Module):
    """A first-in, first-out queue of the latest `size` keys and their ids, stored oldest first."""

    def __init__(self, size: int, embedding_dim: int) -> None:
        """Create an empty queue for `size` embeddings of length `embedding_dim`, and their ids."""
        super().__init__()
        self.vectors = nn.Buffer(torch.zeros(size, embedding_dim))
        self.ids = nn.Buffer(torch.full((size,), _EMPTY_SLOT_ID))

    def exchange_keys(self, vectors: Tensor, ids: Tensor, include_new: bool) -> tuple[Tensor, Tensor]:
        """Enqueue the embeddings `vectors` [N, D] and `ids` [N], and return the queue's previous embeddings and ids.

        The new keys are appended to the result if `include_new` is true, or if the queue was empty.
        """
        is_filled = self.ids != _EMPTY_SLOT_ID
        new_count = len(ids) if include_new or not is_filled.any() else 0
        returned_vectors = torch.cat([self.vectors[is_filled], vectors[:new_count]])
        returned_ids = torch.cat([self.ids[is_filled], ids[:new_count]])
        self.vectors.copy_(torch.cat([self.vectors, vectors])[len(ids) :])
        self.ids.copy_(torch.cat([self.ids, ids])[len(ids) :])
        return returned_vectors, returned_ids


def _get_trainable_parameters(model: DualEncoder) -> dict[str, nn.Parameter]:
    """Return the parameters of `model` that require a gradient, by name."""
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
