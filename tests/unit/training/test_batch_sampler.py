import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from crossray.data.pairs import PairIndex
from crossray.methods.samplers import RandomSampler
from crossray.training.batch_sampler import GlobalBatchSampler, select_local_rows
from crossray.training.settings import TrainingSettings


def build_batch_sampler(pairs, **settings):
    return GlobalBatchSampler.from_pairs(pairs, TrainingSettings(**settings), RandomSampler())


def test_input_sorted_by_class_gives_mixed_batches_that_differ_between_epochs(dataset):
    pairs = dataset.select_training_items().build_pair_index()
    assert (np.diff(pairs.label_ids) >= 0).all()
    sampler = build_batch_sampler(pairs, batch_size=16)
    batches = [sampler.sample_batch(step).images for step in range(sampler.step_count)]
    assert min(len(set(sampler.labels[images])) for images in batches) >= 4
    assert len({frozenset(images) for images in batches}) == len(batches)


@given(st.integers(0, 999), st.integers(2, 40), st.integers(2, 12), st.integers(1, 3))
def test_epoch_visits_each_image_once_with_correct_masks(seed, item_count, batch_size, max_captions):
    generator = np.random.default_rng(seed)
    image_indices = np.unique(generator.integers(0, item_count, item_count), return_inverse=True)[1]
    item_indices = np.repeat(np.arange(item_count), generator.integers(1, 5, item_count))
    text_indices = generator.integers(0, 2 * item_count, len(item_indices))
    pairs = PairIndex(image_indices, image_indices // 2, np.full(item_count, -1), text_indices, item_indices)
    true_pairs = set(zip(image_indices[item_indices], text_indices, strict=True))

    sampler = build_batch_sampler(pairs, batch_size=batch_size, captions_per_picture=max_captions, seed=seed)
    batches = [sampler.sample_batch(step) for step in range(sampler.steps_per_epoch)]
    assert sorted(np.concatenate([batch.images for batch in batches])) == sorted(set(image_indices))
    for batch in batches:
        assert len(batch.images) <= batch_size
        assert len(set(batch.texts)) == len(batch.texts) <= max_captions * len(batch.images)
        positive, ignore = sampler.compute_masks(batch)
        assert positive.any(0).all()
        assert positive.any(1).all()
        for row, image in enumerate(batch.images):
            group = [member for member in batch.images if member // 2 == image // 2]
            for column, text in enumerate(batch.texts):
                group_has_text = any((member, text) in true_pairs for member in group)
                assert positive[row, column] == ((image, text) in true_pairs)
                assert ignore[row, column] == (group_has_text and (image, text) not in true_pairs)


@given(st.integers(1, 20), st.integers(1, 8))
def test_local_rows_have_equal_length_and_concatenate_to_the_batch(row_count, world_size):
    rows_by_rank = [select_local_rows(np.arange(row_count), rank, world_size) for rank in range(world_size)]
    assert len({len(rows) for rows in rows_by_rank}) == 1
    assert np.concatenate(rows_by_rank)[:row_count].tolist() == list(range(row_count))
