"""Training methods: one module per loss, each implementing the interface in `method.py`.

This module finds a method by name and imports no torch, so that settings can be read without it.
"""

from __future__ import annotations

import pkgutil
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from crossray.errors import UserError
from crossray.serialization import serialize_settings

if TYPE_CHECKING:
    from crossray.methods.method import Method

# The import path of each built-in method, by the name that `training.method` accepts.
METHODS = {
    "contrastive": "crossray.methods.contrastive:Contrastive",
    "selective": "crossray.methods.selective:Selective",
    "mutual": "crossray.methods.mutual:Mutual",
    "momentum": "crossray.methods.momentum:Momentum",
    "late": "crossray.methods.late:Late",
    "graph": "crossray.methods.graph:Graph",
}
# For each built-in method, the keys that format 1 hashes into a run key, mapped to the fields of its settings.
_TOKEN_KEYS = {"token_width": "token_width", "grid": "grid", "vector_weight": "vector_weight"}
_HASHED_KEYS = {
    "contrastive": {"scale": "scale"},
    "selective": {"mining": "mining", "margin": "margin", "gap": "gap"},
    "mutual": {
        "picture_margin": "picture_margin",
        "text_margin": "text_margin",
        "graph_weight": "graph_weight",
        "neighbours": "neighbours",
        "per_class": "per_class",
    },
    "momentum": {
        "momentum": "momentum",
        "scale": "scale",
        "queue_size": "queue_size",
        "mlp_width": "mlp_width",
        "shared_mlp": "shared_mlp",
        "positive": "positive",
        "in_batch": "in_batch",
    },
    "late": _TOKEN_KEYS | {"normalise": "normalise", "both_ways": "both_ways"},
    "graph": _TOKEN_KEYS | {"margin": "margin", "candidates": "candidates"},
}


def serialize_method_settings(name: str, settings: Any) -> dict[str, Any]:
    """Return the `settings` of the method `name` as the dict that is hashed to identify a training run.

    A user-defined method has no fixed keys, so all of its fields are hashed under their own names.
    """
    return serialize_settings(settings, _HASHED_KEYS[name]) if name in METHODS else asdict(settings)


def load_method_class(name: str) -> type[Method]:
    """Import and return the method `name`: a key of `METHODS`, or a user-defined method as `module:Class`.

    Raises:
        UserError: If `name` is unknown, cannot be imported, or is not a subclass of `Method`.
    """
    from crossray.methods.method import Method

    if name not in METHODS and ":" not in name:
        raise UserError(
            f"There is no method {name!r}. Set training.method to one of {', '.join(METHODS)}, "
            "or to a user-defined method as module:Class."
        )
    try:
        method_class = pkgutil.resolve_name(METHODS.get(name, name))
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"Cannot import the method {name}: {error}. Check that the directory of its module is on PYTHONPATH."
        ) from None
    if not (isinstance(method_class, type) and issubclass(method_class, Method)):
        raise UserError(f"The method {name} is not a subclass of crossray.methods.method.Method.")
    return method_class
