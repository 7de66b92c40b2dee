"""Resolves a Hugging Face id to one commit, so that all of a model's files come from the same revision."""

from functools import cache
from pathlib import Path

from crossray.errors import SystemFailure, UserError


@cache
def download_hub_config(reference: str) -> Path:
    """Return the local path of config.json for the Hugging Face id `reference`. Its parent is named after the commit.

    A previously downloaded copy takes precedence over the hub, so that a job never changes its base model while it
    runs, and works offline.
    """
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        cached_path = try_to_load_from_cache(reference, "config.json")
        return Path(cached_path if isinstance(cached_path, str) else hf_hub_download(reference, "config.json"))
    except Exception as error:
        raise_if_hub_outage(error, reference)
        if not isinstance(error, OSError | ValueError):
            raise
        reason = str(error).strip().splitlines()[0]
        raise UserError(
            f"{reference} is not a local directory, and cannot be downloaded from Hugging Face: {reason}"
        ) from None


def raise_if_hub_outage(error: BaseException, reference: str) -> None:
    """Raise `SystemFailure` if `error` was caused by a failed connection to the hub, or by HTTP status 429 or 5xx."""
    cause: BaseException | None = error
    while cause:
        status_code = getattr(getattr(cause, "response", None), "status_code", 0)
        # Matched by name, because huggingface_hub has changed its HTTP library between releases.
        is_transport_error = any(error_class.__name__ == "TransportError" for error_class in type(cause).__mro__)
        if status_code == 429 or status_code >= 500 or is_transport_error:
            raise SystemFailure(f"Hugging Face is unavailable, so {reference} cannot be downloaded: {cause}") from error
        cause = cause.__cause__ or cause.__context__
