"""The base class of all towers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from crossray.model.device_transfer import allocate_staging_buffer
from crossray.model.heads import MlpHead, TokenHead
from crossray.model.spec import TowerSpec
from crossray.model.tokenization import pad_token_ids, tokenize_texts
from crossray.model.towers.batch import TowerInputs, TowerOutput, build_attention_mask, select_position
from crossray.preprocessing.regions import decode_regions

_MAX_TRAINABLE_VOCABULARY_SIZE = 100_000
_LENGTH_PREFIX_BYTES = 4  # a serialized row of hidden states starts with its token count
# The frozen, trainable and evaluation-mode layers of both towers are all variants of one compiled function.
_MAX_COMPILED_VARIANTS = 32


class Tower(nn.Module):
    """Encodes one modality with a transformers backbone that can be split between any two layers.

    `forward_frozen` runs the embeddings and the first `frozen_layer_count` layers. Training caches its output, and the
    int8 engine replaces those layers. `forward_trainable` runs the remaining layers and pools the result.

    A subclass implements `forward_layer` and `pool_states`, and overrides the other hooks where its backbone differs.

    The names of submodules (`mlp`, `token_head`, and a subclass's `projection` or `fresh`) are keys in
    heads.safetensors, and their order is part of the weight digests, so neither can change.
    """

    backbone_class: str | None = None  # the name of the backbone's class in transformers
    attends_to_padding = False  # if true, every text is padded to max_sequence_length
    # True if the forward pass never synchronizes with the host, and trailing padding does not affect its output.
    supports_cuda_graphs = False

    def __init__(self, spec: TowerSpec, backbone: Any, load_tokenizer: Callable[[], Any] | None = None) -> None:
        """Wrap `backbone`. A text tower also needs `load_tokenizer`, which is called at the tokenizer's first use."""
        super().__init__()
        self.spec = spec
        self.backbone = backbone
        self.frozen_layer_count = spec.frozen_layer_count
        self.has_frozen_embeddings = False
        self.int8_graph: Callable[[Tensor], Tensor] | None = None  # if set, it runs instead of the frozen layers
        self.mlp = MlpHead(spec.embedding_dim, spec.mlp_hidden_size) if spec.mlp_hidden_size else None
        self.token_head = TokenHead(self.final_state_dim, spec.token_head) if spec.token_head else None
        self._load_tokenizer = load_tokenizer

    @property
    def device(self) -> torch.device:
        """The device that holds the tower's weights."""
        return next(self.parameters()).device

    @cached_property
    def tokenizer(self) -> Any:
        """The transformers tokenizer of a text tower."""
        assert self._load_tokenizer, "only text towers have a tokenizer"
        return self._load_tokenizer()

    # Hooks that describe the backbone

    @property
    def final_state_dim(self) -> int:
        """The size of each token's final state, which pooling and the token head take as input."""
        return self.spec.hidden_size

    @property
    def layers(self) -> Sequence[nn.Module]:
        """The backbone's layers, from the input to the output."""
        return list(self.backbone.encoder.layers)

    @property
    def embedding_modules(self) -> list[nn.Module]:
        """The modules that run before the first layer, such as the token, patch and position embeddings."""
        return [self.backbone.embeddings]

    @property
    def directly_accessed_linears(self) -> list[nn.Module]:
        """The linear modules whose weights are read directly, so they must not be replaced. By default, none."""
        return []

    def embed_inputs(self, values: Tensor) -> Tensor:
        """Return the first layer's input [B, T, H] for token ids [B, T] or normalized pixels [B, 3, height, width]."""
        return self.backbone.embeddings(values)

    def embed_pixels(self, pixels: Tensor) -> Tensor:
        """Normalize the uint8 `pixels` [B, height, width, 3], and return the first layer's input [B, T, H]."""
        return self.embed_inputs(self.normalize_pixels(pixels).permute(0, 3, 1, 2))

    def forward_layer(self, layer: Any, hidden_states: Tensor, lengths: Tensor) -> Tensor:
        """Apply `layer` to `hidden_states` [B, T, H], whose rows have `lengths` [B] tokens before their padding."""
        raise NotImplementedError

    def get_pooled_position(self, lengths: Tensor) -> Tensor | None:
        """Return the [B] index of the token whose state becomes the embedding, or None if all tokens are pooled."""
        return None

    def forward_pooled_layer(self, layer: Any, hidden_states: Tensor, lengths: Tensor, position: Tensor) -> Tensor:
        """Return the [B, 1, H] output of the last `layer` at the token index `position` [B].

        An override can skip the computation of the other tokens.
        """
        return select_position(self.forward_layer(layer, hidden_states, lengths), position)

    def compute_final_states(self, hidden_states: Tensor, lengths: Tensor) -> Tensor:
        """Apply the modules after the last layer, such as a layer norm, to `hidden_states` [B, T, H]. Here, none."""
        return hidden_states

    def pool_states(self, final_states: Tensor, lengths: Tensor) -> Tensor:
        """Reduce `final_states` [B, T, H] to unnormalized embeddings [B, D].

        T is 1 if the tower pools a single token, which `get_pooled_position` selects.
        """
        raise NotImplementedError

    # Batching

    def collate_rows(self, rows: Sequence[bytes], cached_dtype: torch.dtype | None = None) -> TowerInputs:
        """Return `rows` as a padded batch on the host.

        Args:
            rows: The output of `preprocess_image` or `preprocess_text`, or that of `serialize_hidden_states`.
            cached_dtype: The dtype of the hidden states, if `rows` comes from `serialize_hidden_states`.
        """
        if cached_dtype:
            return self._collate_hidden_states(rows, cached_dtype)
        if self.spec.image_preprocessing:
            return self.collate_images(rows)
        if self.spec.reads_regions:
            return self._collate_regions(rows)
        return self._collate_texts(rows)

    def collate_images(self, rows: Sequence[bytes]) -> TowerInputs:
        """Return the resized RGB images in `rows` as a uint8 batch [B, height, width, 3]."""
        assert self.spec.image_preprocessing
        resize = self.spec.image_preprocessing.resize
        pixels = allocate_staging_buffer((len(rows), resize.height, resize.width, 3), self.device)
        np.stack([np.frombuffer(row, np.uint8) for row in rows], out=pixels.numpy().reshape(len(rows), -1))
        return TowerInputs(pixels, torch.full((len(rows),), self.spec.max_sequence_length))

    def _collate_regions(self, rows: Sequence[bytes]) -> TowerInputs:
        """Return the .npy region features in `rows` as a zero-padded batch [B, T, H], with each row's region count."""
        features = [torch.from_numpy(decode_regions(row, self.spec.hidden_size)) for row in rows]
        region_counts = torch.tensor([len(image_features) for image_features in features])
        return TowerInputs(pad_sequence(features, batch_first=True), region_counts)

    def _collate_texts(self, rows: Sequence[bytes]) -> TowerInputs:
        """Tokenize the UTF-8 `rows`, and return their padded token ids [B, T] and their lengths [B]."""
        max_length = self.spec.max_sequence_length
        token_ids = tokenize_texts(self.tokenizer, [str(row, "utf-8") for row in rows], max_length)
        padded_length = max_length if self.attends_to_padding else None
        padded_ids, lengths = pad_token_ids(token_ids, self.tokenizer.pad_token_id, padded_length)
        return TowerInputs(torch.from_numpy(padded_ids), torch.from_numpy(lengths))

    def _collate_hidden_states(self, rows: Sequence[bytes], dtype: torch.dtype) -> TowerInputs:
        """Return the serialized hidden states in `rows` as a zero-padded batch [B, T, H] of `dtype`."""
        buffer = allocate_staging_buffer((len(rows), max(map(len, rows)) - _LENGTH_PREFIX_BYTES), self.device)
        for buffer_row, row in zip(buffer.numpy(), rows, strict=True):
            byte_count = len(row) - _LENGTH_PREFIX_BYTES
            buffer_row[:byte_count] = np.frombuffer(row, np.uint8, offset=_LENGTH_PREFIX_BYTES)
            buffer_row[byte_count:] = 0
        lengths = torch.tensor([int.from_bytes(row[:_LENGTH_PREFIX_BYTES], "little") for row in rows])
        return TowerInputs(buffer.view(dtype).view(len(rows), -1, self.spec.hidden_size), lengths, is_cached=True)

    def serialize_hidden_states(self, batch: TowerInputs) -> list[bytes]:
        """Return one byte string for each input of `batch`, whose values are hidden states [B, T, H].

        A row holds the token count, then the hidden states. Padding is dropped unless the tower attends to it.
        """
        state_bytes = batch.values.contiguous().view(torch.uint8).numpy()
        return [
            length.to_bytes(_LENGTH_PREFIX_BYTES, "little") + states[: None if self.attends_to_padding else length].data
            for states, length in zip(state_bytes, batch.lengths.tolist(), strict=True)
        ]

    def normalize_pixels(self, pixels: Tensor) -> Tensor:
        """Convert `pixels` [..., 3] from the range 0 to 255 to floats with the backbone's mean and standard deviation.

        This runs on the device, so that the copy from the host moves uint8 instead of four times as many bytes.
        """
        preprocessing = self.spec.image_preprocessing
        assert preprocessing
        scale, shift = _compute_scale_and_shift(tuple(preprocessing.mean), tuple(preprocessing.std), pixels.device)
        return torch.addcmul(shift, pixels, scale)

    # The forward pass

    def forward_frozen(self, inputs: TowerInputs, layer_count: int) -> Tensor:
        """Return the hidden states [B, T, H] after the embeddings and the first `layer_count` layers.

        Cached `inputs` already are those states, and are returned unchanged.
        """
        if inputs.is_cached:
            return inputs.values
        embed = self.embed_pixels if self.spec.image_preprocessing else self.embed_inputs
        hidden_states = embed(inputs.values)
        if self.int8_graph:
            assert layer_count == self.frozen_layer_count, "an int8 graph is built for a fixed number of layers"
            return self.int8_graph(hidden_states)
        if hidden_states.is_cuda and hidden_states.is_floating_point() and torch.is_autocast_enabled("cuda"):
            # Match the dtype of cached states. In fp32, every layer would read and write twice as many bytes.
            hidden_states = hidden_states.bfloat16()
        for layer in self.layers[:layer_count]:
            hidden_states = self.forward_layer(layer, hidden_states, inputs.lengths)
        return hidden_states

    def forward_trainable(self, hidden_states: Tensor, inputs: TowerInputs) -> tuple[Tensor, Tensor]:
        """Run the layers above the frozen ones, and return the unnormalized embeddings [B, D] and the final states.

        The final states are [B, T, H]. Without a token head, a tower that pools a single token computes only that token
        in its last layer, and they are [B, 1, H].
        """
        lengths, layers = inputs.lengths, self.layers[self.frozen_layer_count :]
        position = self.get_pooled_position(lengths)
        if position is not None and layers and not self.token_head:
            for layer in layers[:-1]:
                hidden_states = self.forward_layer(layer, hidden_states, lengths)
            hidden_states = self.forward_pooled_layer(layers[-1], hidden_states, lengths, position)
            final_states = self.compute_final_states(hidden_states, lengths)
            return self.pool_states(final_states, lengths), final_states
        for layer in layers:
            hidden_states = self.forward_layer(layer, hidden_states, lengths)
        final_states = self.compute_final_states(hidden_states, lengths)
        pooled_states = final_states if position is None else select_position(final_states, position)
        return self.pool_states(pooled_states, lengths), final_states

    def forward(self, inputs: TowerInputs) -> TowerOutput:
        """Return the unit-length embeddings of `inputs`, and their token features if the tower has a token head."""
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.has_frozen_embeddings):
            hidden_states = self.forward_frozen(inputs, self.frozen_layer_count)
        vectors, final_states = self.forward_trainable(hidden_states, inputs)
        vectors = F.normalize(vectors.float(), dim=-1)
        if self.mlp:
            vectors = F.normalize(self.mlp(vectors.to(self.mlp.widen.weight.dtype)).float(), dim=-1)
        if not self.token_head:
            return TowerOutput(vectors)
        tokens = self.token_head(final_states)
        return TowerOutput(vectors, tokens, build_attention_mask(inputs.lengths, tokens.shape[1]))

    # Configuration for training and inference

    def freeze_layers(self, layer_count: int | None) -> None:
        """Freeze the embeddings and the first `layer_count` layers, and put all other modules in training mode.

        With None, the embeddings are trained too. A token embedding table of over 100,000 rows is always frozen.
        """
        self.frozen_layer_count = layer_count or 0
        self.has_frozen_embeddings = layer_count is not None
        self.requires_grad_(True).train()
        if layer_count is not None:
            for module in (*self.embedding_modules, *self.layers[:layer_count]):
                module.requires_grad_(False).eval()
        for module in self.modules():
            # A multilingual table is larger than the rest of the tower, and few of its rows would ever get a gradient.
            if isinstance(module, nn.Embedding) and module.num_embeddings > _MAX_TRAINABLE_VOCABULARY_SIZE:
                module.requires_grad_(False)

    def attach_int8_graph(self, graph: Callable[[Tensor], Tensor], layer_count: int) -> None:
        """Replace the first `layer_count` layers with `graph`, their compiled int8 model, and free their weights.

        Afterwards the tower can be used for inference only.
        """
        self.int8_graph = graph
        self.frozen_layer_count = layer_count
        for layer in self.layers[:layer_count]:
            layer.to("meta")

    def compile_layers(self, required: bool = True) -> None:
        """Compile `forward_layer` with `torch.compile`, so that one compilation serves every layer and batch size.

        Unless `required` is true, a compilation error (as on a host without a compiler) falls back to eager execution.
        """
        compiled_forward = torch.compile(self.forward_layer, dynamic=True)

        def forward_layer(layer: Any, hidden_states: Tensor, lengths: Tensor) -> Tensor:
            """Apply `layer` to `hidden_states` [B, T, H] through the compiled function."""
            # Patched at each call, because these options are thread-local.
            with torch._dynamo.config.patch(suppress_errors=not required, recompile_limit=_MAX_COMPILED_VARIANTS):
                return compiled_forward(layer, hidden_states, lengths)

        self.forward_layer = forward_layer  # type: ignore[method-assign]


@contextmanager
def use_eval_mode(model: nn.Module) -> Iterator[None]:
    """Put `model` in evaluation mode, then restore each module's mode, so that frozen modules stay without dropout."""
    training_modules = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for module in training_modules:
            module.training = True


@cache
def _compute_scale_and_shift(
    mean: tuple[float, ...], std: tuple[float, ...], device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return the tensors on `device` for which `pixels * scale + shift` equals `(pixels / 255 - mean) / std`.

    The result is cached, because each copy to a GPU would wait for all previously queued kernels.
    """
    with torch.inference_mode(False):
        scale = 1 / (255 * torch.tensor(std, device=device))
        shift = (-torch.tensor(mean) / torch.tensor(std)).to(device)
    return scale, shift
