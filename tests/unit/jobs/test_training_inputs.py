import pytest

from crossray.training.settings import TrainingSettings
from crossray_jobs.pipelines.batch_inference import _split_rows_evenly
from crossray_jobs.pipelines.train.splits import select_training_splits


def test_training_sample_is_contained_in_every_larger_sample(dataset):
    def list_training_ids(item_count):
        return set(select_training_splits(dataset, TrainingSettings(items=item_count)).training.items["id"].to_pylist())

    assert len(list_training_ids(10)) == 10
    assert list_training_ids(10) < list_training_ids(20) < list_training_ids(9999) == list_training_ids(None)


@pytest.mark.parametrize(
    ("row_count", "min_batch_count", "actor_count", "batch_count"), [(6000, 47, 2, 48), (3, 1, 8, 3), (128, 1, 1, 1)]
)
def test_rows_are_split_evenly_among_actors(row_count, min_batch_count, actor_count, batch_count):
    batches = [range(*bounds) for bounds in _split_rows_evenly(row_count, min_batch_count, actor_count)]
    assert [row for batch in batches for row in batch] == list(range(row_count))
    assert (len(batches), {len(batch) for batch in batches}) == (batch_count, {row_count // batch_count})
