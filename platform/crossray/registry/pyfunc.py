"""The loader for `mlflow.pyfunc.load_model`. Every registered version stores this module's name, so it cannot move."""

from pathlib import Path
from typing import Any

import numpy as np

from crossray.errors import UserError
from crossray.inference.encoder import Encoder
from crossray.preprocessing.image import decode_base64_image


class PyfuncModel:
    """The model in `directory`, with MLflow's pyfunc interface."""

    def __init__(self, directory: Path) -> None:
        self.encoder = Encoder(directory)

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> np.ndarray:
        """Return the [N, embedding_dim] embeddings of N texts or images.

        `model_input` is one value, a list, or a data frame or dict with either a `text` or an `image` column. Without
        a column name, strings are texts. MLflow passes `params`, which is ignored.
        """
        if isinstance(model_input, str | bytes):
            model_input = [model_input]
        if not hasattr(model_input, "columns") and not isinstance(model_input, dict):
            model_input = {"text" if all(isinstance(value, str) for value in model_input) else "image": model_input}
        if ("text" in model_input) == ("image" in model_input):
            raise UserError(f"model_input needs either a `text` or an `image` column, and has {list(model_input)}.")
        column = model_input["text" if "text" in model_input else "image"]
        values: list[Any] = [column] if isinstance(column, str | bytes) else list(column)
        if "text" in model_input:
            return self.encoder.encode_texts(values)
        # A string is base64 and never a path, because this model may be served to other users.
        images = [decode_base64_image(value) if isinstance(value, str) else value for value in values]
        return self.encoder.encode_images(images)


def _load_pyfunc(path: str) -> PyfuncModel:
    """Load the model directory `path`. MLflow calls this function by its name."""
    return PyfuncModel(Path(path))
