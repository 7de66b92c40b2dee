import pytest

from helpers.stages import build_split_loader


@pytest.fixture(scope="module")
def training_loader(base_model, dataset):
    return build_split_loader(base_model, dataset.select_training_items())


@pytest.fixture(scope="module")
def validation_loader(base_model, dataset):
    return build_split_loader(base_model, dataset.select_split("validation"))
