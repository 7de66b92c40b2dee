"""Selects and validates the items that a run trains, validates and tests on."""

import logging
from dataclasses import dataclass

from crossray.data.dataset import Dataset
from crossray.errors import UserError
from crossray.methods import load_method_class
from crossray.training.settings import TrainingSettings

_MAX_TEST_ITEMS = 5000

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingSplits:
    """The captioned images of each split. `test` can be empty."""

    training: Dataset
    validation: Dataset
    test: Dataset


def select_training_splits(dataset: Dataset, settings: TrainingSettings) -> TrainingSplits:
    """Return the splits of `dataset`, sampled down to the limits in `settings`.

    Raises `UserError` if a split is too small, or lacks the labels that `settings` require.
    """
    if not dataset.select_paired_items():
        raise UserError("No item has both an image and a caption to train on. --epochs 0 registers the base as it is.")
    training = dataset.select_training_items()
    validation = dataset.select_split("validation").select_paired_items().sample_items(settings.validation_items)
    for split, items in (("train", training), ("validation", validation)):
        if (image_count := len(items.images.keys)) < 2:
            raise UserError(
                f"Training needs at least two captioned images in the {split} split, and it has {image_count}. Add "
                "data, or pass --split-column none to ignore the splits in columns and file names. --epochs 0 "
                "registers the base as it is."
            )
    _validate_labels(training, validation, settings)
    if excluded_count := len(dataset.select_split("train").select_paired_items()) - len(training):
        logger.info(
            f"Excluded {excluded_count:,} training items whose image or group is also in the validation or test split"
        )
    test = dataset.select_split("test").select_paired_items().sample_items(_MAX_TEST_ITEMS)
    return TrainingSplits(training.sample_items(settings.items) if settings.items else training, validation, test)


def _validate_labels(training: Dataset, validation: Dataset, settings: TrainingSettings) -> None:
    """Raise `UserError` if `training.keep` or a method needs labels that the items do not have."""
    if settings.keep == "map" and validation.items["label"].null_count == len(validation):
        raise UserError("training.keep=map needs labels in the validation split.")
    unlabeled_count = training.items["label"].null_count if settings.classes == "label" else 0
    for name in settings.method_weights:
        if unlabeled_count and load_method_class(name).needs_labels:
            raise UserError(
                f"The method {name} needs classes, and {unlabeled_count:,} training items have no label. "
                "--set training.classes=group makes each group, or each image without one, its own class."
            )
