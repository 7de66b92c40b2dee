"""The hash that names datasets, runs, caches and packs. Changing it would invalidate every stored workspace."""

import hashlib
import json

_HEX_DIGIT_COUNT = 32


def hash_bytes(*parts: bytes | memoryview) -> str:
    """Return the first 128 bits of the SHA-256 of the concatenated `parts`, in hexadecimal."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part)
    return hasher.hexdigest()[:_HEX_DIGIT_COUNT]


def hash_json(*values: object) -> str:
    """Return the hash of the JSON-serializable `values`. The order of a dictionary's keys has no effect."""
    return hash_bytes(json.dumps(values, sort_keys=True).encode())
