"""Combines the training methods of a run into one loss."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

from torch import Tensor, nn

from crossray.methods import load_method_class
from crossray.methods.method import Batch, Method, MomentumKeys
from crossray.methods.samplers import RandomSampler
from crossray.model.dual_encoder import DualEncoder
from crossray.model.towers.batch import TowerInputs

# The keyword arguments of each method's `Settings`, by the method's name.
MethodOptions = Mapping[str, Mapping[str, Any]]


def select_sampler(options: MethodOptions) -> RandomSampler:
    """Return the sampler of the first method in `options` that defines one, or else a `RandomSampler`."""
    for name, setting_values in options.items():
        method_class = load_method_class(name)
        if sampler := method_class.sampler(method_class.Settings(**setting_values)):
            return sampler
    return RandomSampler()


class WeightedMethodSum(nn.Module):
    """The weighted sum of the losses of one or more methods."""

    def __init__(
        self, weights: Mapping[str, float], options: MethodOptions, model: DualEncoder, class_count: int
    ) -> None:
        """Create each method named in `weights` with its `options`. The methods can add heads to `model`."""
        super().__init__()
        model.remove_reranker()  # the base model's reranker would no longer match the towers after training
        self.weights = list(weights.values())
        methods = []
        for name in weights:
            method_class = load_method_class(name)
            methods.append(method_class(method_class.Settings(**options.get(name, {})), model, class_count))
        self.methods = cast(Sequence[Method], nn.ModuleList(methods))
        for method in methods:
            method.start(model)

    def keys(self, model: DualEncoder, images: TowerInputs, texts: TowerInputs) -> MomentumKeys | None:
        """Return the momentum encoders' embeddings of `images` and `texts`, or None if no method has such encoders."""
        for method in self.methods:
            if keys := method.keys(model, images, texts):
                return keys
        return None

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return the weighted sum as "loss", and the methods' other scalars as "METHOD.NAME".

        If there are several methods, the result also has the unweighted loss of each as "METHOD.loss".
        """
        results = [method(batch) for method in self.methods]
        metrics = {
            f"{type(method).__name__.lower()}.{name}": value
            for method, result in zip(self.methods, results, strict=True)
            for name, value in result.items()
            if name != "loss" or len(results) > 1
        }
        loss = sum(weight * result["loss"] for weight, result in zip(self.weights, results, strict=True))
        return {**metrics, "loss": loss}
