"""Crossray's library: data, models, training, evaluation, the search index and the registry. It never imports Ray."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from crossray import environment
from crossray.errors import UserError

if TYPE_CHECKING:
    from crossray.inference.encoder import Encoder
    from crossray.model.spec import Precision

__all__ = ["UserError", "load"]
__version__ = "0.1.0"

# The variable is set only in Ray workers that Crossray started. Importing this package is their only entry point.
if environment.FORWARDED_VARIABLE in os.environ:
    environment.configure_process()


@environment.use_library_defaults()
def load(model: str, device: str | None = None, precision: Precision | None = None) -> Encoder:
    """Return an `Encoder` for `model`, without starting Ray.

    Args:
        model: A registered version (`name@alias`, `name/3` or `name`), a Hugging Face id, or a local or S3 directory.
        device: A torch device name. The default is a GPU if there is one, and otherwise the CPU.
        precision: "bf16" or "fp32". The default is the faster one on `device`, except that on a CPU that supports
            int8, a version that is served in int8 opens in int8.

    Raises:
        UserError: `model` does not exist or is not a supported model.

    Example:
        >>> encoder = crossray.load("photos@champion")
        >>> scores = encoder.encode_images(["photo.png"]) @ encoder.encode_texts("a red bicycle")
    """
    import torch

    from crossray.inference.encoder import Encoder
    from crossray.inference.engine import choose_local_engine
    from crossray.model.device import choose_device
    from crossray.release.release import resolve_model_and_engine
    from crossray.workspace import Workspace

    model_directory, served_engine = resolve_model_and_engine(Workspace.current(), model)
    engine = choose_local_engine(served_engine, torch.device(device) if device else choose_device(), precision)
    return Encoder.from_engine(model_directory, engine, device)
