"""The rules for choosing an engine that need neither a job nor a cluster."""

from pathlib import Path

import pytest
import torch

from crossray.inference.engine import Engine, choose_int8_layer_count, choose_local_engine
from crossray.model.spec import TowerSpec

INT8_ENGINE = Engine("fp32", {"image": Path("engines/12-weights-build")})


@pytest.mark.parametrize(
    ("served_engine", "device", "precision", "supports_int8", "expected"),
    [
        (INT8_ENGINE, "cpu", None, True, INT8_ENGINE),
        (INT8_ENGINE, "cpu", "fp32", True, Engine("fp32")),
        (INT8_ENGINE, "cpu", None, False, Engine("bf16")),
        (INT8_ENGINE, "cuda", None, True, Engine("bf16")),
        (Engine("fp32"), "cpu", None, True, Engine("bf16")),
        (None, "cpu", None, True, Engine("bf16")),
    ],
)
def test_local_engine_is_int8_only_if_served_so_and_not_overridden(
    monkeypatch, served_engine, device, precision, supports_int8, expected
):
    monkeypatch.setattr("crossray.inference.int8.is_int8_supported", lambda: supports_int8)
    monkeypatch.setattr("crossray.model.device.choose_precision", lambda device: "bf16")
    assert choose_local_engine(served_engine, torch.device(device), precision) == expected


@pytest.mark.parametrize(
    ("family", "frozen_layer_count", "expected"),
    [
        ("siglip-pictures", 0, 12),
        ("siglip-texts", 0, 11),  # the last layer computes only the pooled position
        ("siglip-texts", 9, 9),
        ("siglip-texts", 8, 11),  # less than three quarters of the tower was frozen
        ("clip-texts", 0, 0),  # it has an attention mask
    ],
)
def test_int8_layer_count_depends_on_family_and_frozen_layers(family, frozen_layer_count, expected):
    tower = TowerSpec(family, 12, 768, 64, 768, frozen_layer_count=frozen_layer_count)
    assert choose_int8_layer_count(tower) == expected
