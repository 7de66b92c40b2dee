"""Runs one optimizer step on the global batch of all ranks."""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel

from crossray.methods.method import Batch, MomentumKeys
from crossray.methods.weighted_sum import MethodOptions, WeightedMethodSum
from crossray.modality import MODALITIES
from crossray.model.device_transfer import copy_to_device
from crossray.model.dual_encoder import DualEncoder
from crossray.model.spec import Precision
from crossray.model.towers.batch import TowerInputs, TowerOutput
from crossray.training.batch_sampler import BatchIndices, GlobalBatchSampler
from crossray.training.distributed import all_gather_outputs, all_gather_rows, all_reduce_mean, get_rank, get_world_size
from crossray.training.optimizer import build_optimizer, compute_learning_rate_factor, scale_learning_rates

# The bytes of activations that a Transformer layer keeps for its backward pass, per byte of its input.
_ACTIVATION_BYTES_PER_INPUT_BYTE = 18
_ACTIVATION_MEMORY_FRACTION = 0.5

# The image inputs and the text inputs of one forward pass.
_MicroBatch = tuple[TowerInputs, TowerInputs]
# The image tower's and the text tower's output for a micro-batch. It is None for a modality without rows.
_TowerOutputs = list[TowerOutput | None]


@dataclass(frozen=True)
class LocalBatch:
    """This rank's `images` and `texts` of one step, on its device, and the `indices` of the global batch."""

    indices: BatchIndices
    images: TowerInputs
    texts: TowerInputs


class Trainer:
    """Trains a model one step at a time, in a single process or on every rank of a process group.

    Each rank encodes its part of the batch. The outputs are gathered, and every rank computes the loss of the global
    batch, so the gradient does not depend on the number of ranks.

    Attributes:
        method: The run's training methods, combined into one loss.
        root_module: The model and the method as one module. Their tensors' names start with "model." and "method.".
        trainable_parameters: The parameters of `root_module` that are not frozen, by name.
    """

    def __init__(
        self,
        model: DualEncoder,
        method_options: MethodOptions,
        batch_sampler: GlobalBatchSampler,
        device: torch.device,
        precision: Precision,
        chunk_size: int | None = None,
        cpu_memory_bytes: int = 8 * 2**30,
    ) -> None:
        """Freeze the lower layers of `model`, create the methods and the optimizer, and move them to `device`.

        Args:
            model: The model to train, which is modified in place.
            method_options: The settings of the methods in `training.method`.
            batch_sampler: The run's batches and its `TrainingSettings`.
            device: This rank's device.
            precision: The precision of the towers' computation. The weights and the loss are always fp32.
            chunk_size: The number of images per micro-batch. By default, as many as fit in half of the memory.
            cpu_memory_bytes: The memory available to this rank if `device` is a CPU.
        """
        settings = batch_sampler.settings
        self.batch_sampler, self.device, self.precision, self.chunk_size = batch_sampler, device, precision, chunk_size
        is_cuda = device.type == "cuda"
        self.memory_bytes = torch.cuda.get_device_properties(device).total_memory if is_cuda else cpu_memory_bytes

        torch.manual_seed(settings.seed)
        for tower in (model.image, model.text):
            tower.freeze_layers(settings.count_frozen_layers(tower.spec))
        class_count = int(batch_sampler.labels.max()) + 1
        method = WeightedMethodSum(settings.method_weights, method_options, model, class_count)
        self.model, self.method = model.to(device), method.to(device)
        self.root_module = nn.ModuleDict({"model": model, "method": method})
        self.trainable_parameters = {
            name: parameter for name, parameter in self.root_module.named_parameters() if parameter.requires_grad
        }
        self.optimizer = build_optimizer(self.trainable_parameters, settings)

        # DDP wraps only the towers. The method and the reranker run after the all-gather, outside its forward pass.
        self._parameters_outside_ddp = [
            parameter for module in (method, model.reranker) if module for parameter in module.parameters()
        ]
        self.ddp = None
        if get_world_size() > 1:
            towers = DualEncoder(model.image, model.text, model.base)
            # init_sync=False: every rank loaded the same model with the same seed, so no weights need a broadcast.
            self.ddp = DistributedDataParallel(towers, init_sync=False, gradient_as_bucket_view=True)

    def autocast(self) -> torch.autocast:
        """Return a context manager in which the towers compute in the trainer's precision."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "bf16")

    def run_step(self, batch: LocalBatch) -> dict[str, float]:
        """Update the weights with the gradient of `batch`.

        Returns:
            The method's metrics, including "loss", with "gradient_norm" (before clipping) and "learning_rate".
        """
        settings = self.batch_sampler.settings
        metrics = self.compute_gradients(batch)
        gradient_norm = nn.utils.clip_grad_norm_(self.trainable_parameters.values(), settings.clip_norm or math.inf)
        factor = compute_learning_rate_factor(batch.indices.step, self.batch_sampler.step_count, settings.warmup)
        scale_learning_rates(self.optimizer, factor)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return {
            **{name: value.item() for name, value in metrics.items()},
            "gradient_norm": gradient_norm.item(),
            "learning_rate": factor * settings.peak_learning_rate,
        }

    def compute_gradients(self, batch: LocalBatch) -> dict[str, Tensor]:
        """Store the gradient of the global batch's loss in each trainable parameter; return the method's metrics."""
        token_fraction = self.batch_sampler.settings.token_share
        images = batch.images._replace(token_fraction=token_fraction)
        texts = batch.texts._replace(token_fraction=token_fraction)
        with torch.no_grad(), self.autocast():
            keys = self.method.keys(self.model, images, texts)

        count = self._count_micro_batches(batch.indices)
        micro_batches = list(zip(images.split_batch(count), texts.split_batch(count), strict=True))
        if count == 1:
            outputs = self._encode_micro_batch(batch.indices.step, 0, micro_batches[0])
            metrics = self._backpropagate_loss(batch.indices, [outputs], keys)
        else:
            metrics = self._backpropagate_with_gradient_cache(batch.indices, micro_batches, keys)
        for parameter in self._parameters_outside_ddp:
            if parameter.grad is not None:
                all_reduce_mean(parameter.grad)
        return metrics

    def _backpropagate_with_gradient_cache(
        self, indices: BatchIndices, micro_batches: list[_MicroBatch], keys: MomentumKeys | None
    ) -> dict[str, Tensor]:
        """Backpropagate the loss of the full batch while holding the activations of only one micro-batch at a time.

        The micro-batches are first encoded without activations, and the loss gives the gradients of their outputs. Each
        is then encoded again to propagate those gradients into the towers. Returns the method's metrics.
        """
        last_index = len(micro_batches) - 1
        with torch.no_grad():
            cached_outputs = [
                self._encode_micro_batch(indices.step, index, micro_batches[index]) for index in range(last_index)
            ]
        cached_features = [
            [tensor.requires_grad_() for tensor in _list_features(outputs)] for outputs in cached_outputs
        ]
        # The last micro-batch keeps its activations through the loss, so it needs no second forward pass.
        with self._disable_gradient_sync():
            last_outputs = self._encode_micro_batch(indices.step, last_index, micro_batches[last_index])
            metrics = self._backpropagate_loss(indices, [*cached_outputs, last_outputs], keys)
        # DDP's all-reduce needs a pass through both towers. Only the first micro-batch always has both modalities, so
        # it runs last.
        for index in reversed(range(last_index)):
            with self._disable_gradient_sync() if index > 0 else nullcontext():
                features = _list_features(self._encode_micro_batch(indices.step, index, micro_batches[index]))
                gradients = [
                    torch.zeros_like(cached) if cached.grad is None else cached.grad
                    for cached in cached_features[index]
                ]
                torch.autograd.backward(features, gradients)
        return metrics

    def _disable_gradient_sync(self) -> AbstractContextManager[None]:
        """Return a context in which backward passes skip DDP's gradient all-reduce. Without DDP, it does nothing."""
        return self.ddp.no_sync() if self.ddp else nullcontext()

    def _encode_micro_batch(self, step: int, micro_batch_index: int, micro_batch: _MicroBatch) -> _TowerOutputs:
        """Run both towers on `micro_batch`. Repeating the call with the same arguments repeats its dropout masks."""
        torch.manual_seed(self._derive_seed(step, get_rank(), micro_batch_index))
        model = self.ddp if self.ddp and torch.is_grad_enabled() else self.model
        # In bf16 on a CPU, the flash attention kernel's backward pass takes five times as long as the math kernel's.
        use_math_kernel = self.device.type == "cpu" and self.precision == "bf16"
        with self.autocast(), sdpa_kernel(SDPBackend.MATH) if use_math_kernel else nullcontext():
            outputs: _TowerOutputs = model(*micro_batch)
        return outputs

    def _backpropagate_loss(
        self, indices: BatchIndices, micro_batch_outputs: list[_TowerOutputs], keys: MomentumKeys | None
    ) -> dict[str, Tensor]:
        """Gather the outputs and `keys` of all ranks, backpropagate the method's loss, and return its metrics.

        `keys` holds the momentum encoders' embeddings, or None if the method has no such encoders.
        """
        images, texts = _concatenate_micro_batches(micro_batch_outputs)
        image_count, text_count = len(indices.images), len(indices.texts)
        positive, ignore = self.batch_sampler.compute_masks(indices)
        batch = Batch(
            pictures=all_gather_outputs(images, image_count),
            texts=all_gather_outputs(texts, text_count),
            positive=self._copy_to_device(positive),
            ignore=self._copy_to_device(ignore),
            labels=self._copy_to_device(self.batch_sampler.labels[indices.images]).long(),
            picture_ids=self._copy_to_device(indices.images),
            text_ids=self._copy_to_device(indices.texts),
            related=self._compute_related_mask,
            random=torch.Generator().manual_seed(self._derive_seed(indices.step)),
            progress=(indices.step + 1) / self.batch_sampler.step_count,
            keys=keys and (all_gather_rows(keys[0], image_count), all_gather_rows(keys[1], text_count)),
        )
        metrics: dict[str, Tensor] = self.method(batch)
        metrics["loss"].backward()
        return metrics

    def _compute_related_mask(self, image_ids: Tensor, text_ids: Tensor) -> Tensor:
        """Return the [images, texts] mask, on the device, of the texts that belong to each image or its group."""
        mask = self.batch_sampler.compute_related_mask(image_ids.cpu().numpy(), text_ids.cpu().numpy())
        return self._copy_to_device(mask)

    def _copy_to_device(self, array: np.ndarray) -> Tensor:
        """Return `array` as a tensor on the trainer's device."""
        return copy_to_device(torch.tensor(array), self.device)

    def _derive_seed(self, *components: int) -> int:
        """Return a seed that depends only on `training.seed` and `components`, such as a step index and a rank."""
        entropy = [self.batch_sampler.settings.seed, len(components), *components]
        return int(np.random.SeedSequence(entropy).generate_state(1)[0])

    def _count_micro_batches(self, indices: BatchIndices) -> int:
        """Return the number of micro-batches per rank: by `chunk_size`, or the fewest whose activations fit."""
        image_count = math.ceil(len(indices.images) / get_world_size())
        text_count = math.ceil(len(indices.texts) / get_world_size())
        if self.chunk_size:
            return math.ceil(image_count / self.chunk_size)
        layer_input_bytes = 0.0
        for modality, row_count in zip(MODALITIES, (image_count, text_count), strict=True):
            tower = self.model.get_tower(modality)
            trainable_layers = tower.spec.layer_count - tower.frozen_layer_count
            saved_layers = tower.spec.estimate_layers_saved(trainable_layers, self.batch_sampler.settings.token_share)
            row_bytes = tower.spec.estimate_hidden_state_bytes(self.precision)
            layer_input_bytes += row_count * row_bytes * (trainable_layers + 1 - saved_layers)
        activation_bytes = layer_input_bytes * _ACTIVATION_BYTES_PER_INPUT_BYTE
        count = math.ceil(activation_bytes / (self.memory_bytes * _ACTIVATION_MEMORY_FRACTION))
        return min(count, max(image_count, text_count))


def _list_features(outputs: _TowerOutputs) -> list[Tensor]:
    """Return the differentiable tensors of `outputs`: the embeddings and any token features, but not the masks."""
    return [tensor for output in outputs if output for tensor in (output.vectors, output.tokens) if tensor is not None]


def _concatenate_micro_batches(micro_batch_outputs: list[_TowerOutputs]) -> list[TowerOutput]:
    """Concatenate the outputs of the micro-batches into one image output and one text output."""
    concatenated = []
    for modality_outputs in zip(*micro_batch_outputs, strict=True):
        tensors_by_field = zip(*filter(None, modality_outputs), strict=True)
        concatenated.append(TowerOutput(*(torch.cat(field) for field in tensors_by_field if field[0] is not None)))
    return concatenated
