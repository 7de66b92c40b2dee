import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from crossray.methods.momentum import KeyQueue, Momentum
from helpers.loss_references import (
    IMAGE_COUNT,
    SEEDS,
    build_method,
    build_random_batch,
    compute_cross_entropy,
    compute_mean,
)
from helpers.stages import build_trainer, iterate_batches


@settings(max_examples=10)
@given(SEEDS, st.sampled_from(["momentum", "online"]))
@pytest.mark.parametrize("in_batch", [False, True])
def test_momentum_loss_matches_reference(model, in_batch, seed, positive):
    queue_size, scale = 6, 5
    method = build_method(Momentum, model, queue_size=queue_size, scale=scale, positive=positive, in_batch=in_batch)
    previous_batch, batch = build_random_batch(seed + 1), build_random_batch(seed)
    assert method(previous_batch)["loss"].isfinite()

    images, texts = batch.pictures.vectors, batch.texts.vectors
    image_keys, text_keys = batch.keys if positive == "momentum" else (images, texts)
    queued_images, queued_texts = (list(enumerate(keys))[-queue_size:] for keys in previous_batch.keys)
    if in_batch:
        queued_images += enumerate(batch.keys[0])
        queued_texts += enumerate(batch.keys[1])

    def compute_query_loss(query, positive_key, negative_keys):
        return compute_cross_entropy(scale * query @ positive_key, [scale * query @ key for key in negative_keys])

    losses = []
    for image, text in batch.positive.nonzero().tolist():
        negative_texts = [key for text_id, key in queued_texts if text_id % IMAGE_COUNT != image]
        negative_images = [key for image_id, key in queued_images if image_id != text % IMAGE_COUNT]
        losses.append(
            compute_query_loss(images[image], text_keys[text], negative_texts)
            + compute_query_loss(texts[text], image_keys[image], negative_images)
        )
    assert method(batch)["loss"].item() == pytest.approx(compute_mean(losses), abs=1e-4)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6))
def test_key_queue_holds_the_latest_keys(batch_sizes):
    queue = KeyQueue(size=5, embedding_dim=1)
    for ids in torch.arange(sum(batch_sizes)).split(batch_sizes):
        queue.exchange_keys(ids[:, None].float(), ids, include_new=False)
    vectors, ids = queue.exchange_keys(torch.zeros(1, 1), torch.zeros(1, dtype=torch.long), include_new=False)
    assert ids.tolist() == vectors[:, 0].tolist() == list(range(sum(batch_sizes)))[-5:]


def test_ema_weights_are_a_moving_average_of_the_online_weights(base_model, training_loader):
    options = {"momentum": {"momentum": 0.75, "shared_mlp": True}}
    trainer = build_trainer(base_model, training_loader, method="momentum", options=options)
    batches = iterate_batches(trainer, training_loader)
    online_weights = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]
    initial_weights = [parameter.detach().clone() for parameter in online_weights]
    trainer.run_step(next(batches))
    expected = [0.75 * old + 0.25 * new.detach() for old, new in zip(initial_weights, online_weights, strict=True)]
    trainer.run_step(next(batches))  # the average is updated at the start of a step
    torch.testing.assert_close([weight.data for weight in trainer.method.methods[0].ema_weights], expected)
    assert trainer.model.text.mlp is trainer.model.image.mlp
