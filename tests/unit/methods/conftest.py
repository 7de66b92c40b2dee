import pytest

from crossray.model.serialization import load_model
from helpers.stages import build_split_loader


@pytest.fixture(scope="module")
def model(base_model):
    """The loaded base model, to which the methods under test add their heads."""
    return load_model(base_model)


@pytest.fixture(scope="module")
def training_loader(base_model, dataset):
    return build_split_loader(base_model, dataset.select_training_items())
