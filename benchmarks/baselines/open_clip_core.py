"""open_clip's workloads for `benchmarks/core.py`, on its SigLIP B/16 with random weights.

Except in the file workload, the inputs are already tokenized and on the device, which favors open_clip.
"""

import io
from collections.abc import Callable

import open_clip
import torch
from PIL import Image
from torch.utils.data import DataLoader

MODEL_NAME = "ViT-B-16-SigLIP"


class OpenClipWorkloads:
    """Creates workloads: functions that process some rows, wait for the device, and return the number of rows."""

    def __init__(self, device: torch.device, layer_count: int, precision: str, is_compiled: bool) -> None:
        """Create the model. `precision` is "fp32", "pure_bf16" or open_clip's default, "amp_bf16"."""
        torch.backends.cudnn.benchmark = True  # as open_clip's training command sets it
        text_config = {**open_clip.get_model_config(MODEL_NAME)["text_cfg"], "layers": layer_count}
        with device:
            self.model, _, self.transform = open_clip.create_model_and_transforms(
                MODEL_NAME, device=device, text_cfg=text_config
            )
        self.model.visual.trunk.blocks = self.model.visual.trunk.blocks[:layer_count]
        self.device, self.dtype = device, torch.bfloat16 if precision == "pure_bf16" else torch.float32
        self.model.to(self.dtype)
        self.autocast = torch.autocast(device.type, torch.bfloat16, enabled=precision == "amp_bf16")
        towers = {"image": self.model.encode_image, "text": self.model.encode_text}
        self.towers = {modality: torch.compile(tower) if is_compiled else tower for modality, tower in towers.items()}

    def create_embedding_workload(self, modality: str, batch_size: int, batch_count: int) -> Callable[[], int]:
        """Return a workload that embeds one random batch `batch_count` times."""
        self.model.eval()
        inputs = self._create_random_inputs(modality, batch_size)
        return lambda: len(torch.cat([self._encode_inputs(modality, inputs) for _ in range(batch_count)]).cpu())

    def create_query_workload(self, modality: str, query_count: int) -> Callable[[], int]:
        """Return a workload that embeds `query_count` rows, waiting for each result before the next."""
        embed_query = self.create_embedding_workload(modality, 1, 1)
        return lambda: sum(embed_query() for _ in range(query_count))

    def create_file_workload(self, files: list[bytes], batch_size: int, process_count: int) -> Callable[[], int]:
        """Return a workload that decodes image `files` in `process_count` processes, and embeds them."""

        def decode_files(batch: list[bytes]) -> torch.Tensor:
            return torch.stack([self.transform(Image.open(io.BytesIO(file))) for file in batch])

        self.model.eval()
        loader = DataLoader(
            files,
            batch_size,
            collate_fn=decode_files,
            multiprocessing_context="fork",
            num_workers=process_count,
            persistent_workers=True,
            pin_memory=self.device.type == "cuda",
        )

        def embed_files() -> int:
            batches = (pixels.to(self.device, non_blocking=True).to(self.dtype) for pixels in loader)
            return len(torch.cat([self._encode_inputs("image", pixels) for pixels in batches]).cpu())

        return embed_files

    def create_training_workload(
        self, batch_size: int, step_count: int, trained_blocks: int | str
    ) -> Callable[[], int]:
        """Return a workload that trains the top `trained_blocks` blocks, or "all", for `step_count` steps."""
        if isinstance(trained_blocks, int):
            self.model.lock_image_tower(trained_blocks + 1)  # open_clip counts the head as one unlocked group
            self.model.lock_text_tower(trained_blocks + 1)
        parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        optimizer, compute_loss = torch.optim.AdamW(parameters, 1e-5), open_clip.loss.SigLipLoss()
        inputs = {modality: self._create_random_inputs(modality, batch_size) for modality in self.towers}

        def run_steps() -> int:
            for _ in range(step_count):
                with self.autocast:
                    vectors = [tower(inputs[modality], normalize=True) for modality, tower in self.towers.items()]
                    loss = compute_loss(*vectors, self.model.logit_scale.exp(), self.model.logit_bias)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            loss.item()  # waits for the device
            return batch_size * step_count

        return run_steps

    def _create_random_inputs(self, modality: str, row_count: int) -> torch.Tensor:
        if modality == "text":
            return torch.randint(999, (row_count, 64), device=self.device)
        return torch.randn(row_count, 3, 224, 224, device=self.device, dtype=self.dtype)

    @torch.no_grad()
    def _encode_inputs(self, modality: str, inputs: torch.Tensor) -> torch.Tensor:
        with self.autocast:
            return self.towers[modality](inputs, normalize=True)
