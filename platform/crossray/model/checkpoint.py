"""Loads the components of a transformers checkpoint, and checks that they are consistent with each other."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from crossray.errors import UserError, raise_if_system_failure
from crossray.model.hub import download_hub_config, raise_if_hub_outage
from crossray.storage import hash_json, require_readable

_LFS_POINTER_PREFIX = b"version https://git-lfs"
_MAX_LFS_POINTER_BYTES = 1024


@contextmanager
def hide_progress_bars() -> Iterator[None]:
    """Disable the progress bars that transformers draws while it loads or saves weights, during the block."""
    was_enabled = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            transformers.logging.enable_progress_bar()


@hide_progress_bars()
def load_component(component_class: Any, reference: str, **options: Any) -> Any:
    """Return `component_class.from_pretrained(reference, **options)`, without running any remote code.

    `reference` is a directory or a Hugging Face id. An id is pinned to one commit for all of its components.

    Raises:
        UserError: The checkpoint is missing or damaged.
        SystemFailure: The hub or the storage failed.
    """
    is_local = Path(reference).is_dir()
    if not is_local:
        options["revision"] = download_hub_config(reference).parent.name
    try:
        return component_class.from_pretrained(reference, trust_remote_code=False, **options)
    except Exception as error:  # transformers, torch and safetensors raise many types for a damaged file
        raise_if_hub_outage(error, reference)
        raise_if_system_failure(error, reference)
        if is_local:
            _validate_checkpoint_files(Path(reference))
        raise UserError(f"Cannot load {reference}: {str(error).strip()}") from error


def _validate_checkpoint_files(directory: Path) -> None:
    """Raise an error that names the file if `directory` contains an unreadable file or a Git LFS pointer."""
    require_readable(directory)
    small_files = (
        file for file in directory.iterdir() if file.is_file() and file.stat().st_size < _MAX_LFS_POINTER_BYTES
    )
    pointer_names = sorted(file.name for file in small_files if file.read_bytes().startswith(_LFS_POINTER_PREFIX))
    if pointer_names:
        raise UserError(
            f"{directory} has Git LFS pointers instead of {', '.join(pointer_names)}. Run `git lfs pull` there."
        )


def load_weights(model_class: Any, reference: str) -> tuple[Any, dict[str, Any]]:
    """Return the model at `reference` in fp32, and transformers' report of missing and unexpected keys.

    Raises `UserError` if the shape of a stored weight differs from the one that config.json specifies.
    """
    model, loading_report = load_component(
        model_class, reference, dtype=torch.float32, output_loading_info=True, ignore_mismatched_sizes=True
    )
    if loading_report["mismatched_keys"]:
        name, stored_shape, configured_shape = min(loading_report["mismatched_keys"])
        raise UserError(
            f"config.json of {reference} does not match its weights: {name} has the shape {list(stored_shape)}, "
            f"and the configuration gives {list(configured_shape)}."
        )
    return model, loading_report


def load_tokenizer(reference: str, embedding_count: int) -> Any:
    """Return the tokenizer at `reference`.

    Raises `UserError` if it has no vocabulary, or more tokens than the model's `embedding_count` token embeddings.
    """
    tokenizer = load_component(transformers.AutoTokenizer, reference)
    # If the tokenizer files are missing, transformers silently builds a vocabulary of only the special tokens.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:
        expected_files = ", ".join(sorted({"tokenizer.json", *tokenizer.vocab_files_names.values()}))
        raise UserError(f"{reference} has no tokenizer files ({expected_files}). Copy them from its base model.")
    if tokenizer.vocab_size > embedding_count:
        raise UserError(
            f"The tokenizer files of {reference} have {tokenizer.vocab_size:,} tokens, more than "
            f"vocab_size={embedding_count} in its config.json."
        )
    return tokenizer


def hash_tokenizer(tokenizer: Any) -> str:
    """Return a hash of the class, padding token and vocabulary of `tokenizer`, and of a fast tokenizer's pipeline."""
    definition = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else json.dumps(tokenizer.get_vocab())
    return hash_json(type(tokenizer).__name__, tokenizer.pad_token_id, definition)
