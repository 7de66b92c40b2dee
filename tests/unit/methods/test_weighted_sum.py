import pytest

from crossray.errors import UserError
from crossray_jobs.settings_loading import load_settings
from helpers.stages import compute_first_gradients


def test_combined_loss_is_the_weighted_sum_of_the_losses(base_model, training_loader):
    def compute_loss(method):
        return compute_first_gradients(base_model, training_loader, method=method)["loss"].item()

    expected = compute_loss("contrastive") + 3 * compute_loss("selective")
    assert compute_loss({"contrastive": 1, "selective": 3}) == pytest.approx(expected)


def test_two_reranking_methods_are_rejected():
    with pytest.raises(UserError, match="one reranker"):
        load_settings(None, ["training.method.late=1", "training.method.graph=1"]).get_method_options()
