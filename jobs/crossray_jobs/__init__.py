"""Crossray's Python API: one function for each pipeline, from data preparation to promotion.

Example:
    from crossray_jobs import build_index, promote_version, train_model

    result = train_model("products.csv", name="shop")
    build_index(result.reference, "products.csv")
    promote_version(result.reference)

Each name is imported at its first use, so importing this package loads neither Ray, MLflow nor torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from crossray.environment import use_library_defaults

if TYPE_CHECKING:
    from crossray_jobs.console import show_progress as show_progress
    from crossray_jobs.context import share_ray_session as share_ray_session
    from crossray_jobs.pipelines.audit import AuditResult as AuditResult
    from crossray_jobs.pipelines.audit import audit_dataset as audit_dataset
    from crossray_jobs.pipelines.compare import ComparisonResult as ComparisonResult
    from crossray_jobs.pipelines.compare import compare_models as compare_models
    from crossray_jobs.pipelines.embed import EmbeddingResult as EmbeddingResult
    from crossray_jobs.pipelines.embed import embed_dataset as embed_dataset
    from crossray_jobs.pipelines.evaluate import EvaluationResult as EvaluationResult
    from crossray_jobs.pipelines.evaluate import evaluate_model as evaluate_model
    from crossray_jobs.pipelines.garbage_collection import GarbageCollectionResult as GarbageCollectionResult
    from crossray_jobs.pipelines.garbage_collection import collect_garbage as collect_garbage
    from crossray_jobs.pipelines.index import IndexResult as IndexResult
    from crossray_jobs.pipelines.index import build_index as build_index
    from crossray_jobs.pipelines.prepare import PreparationResult as PreparationResult
    from crossray_jobs.pipelines.prepare import prepare_dataset as prepare_dataset
    from crossray_jobs.pipelines.promote import PromotionResult as PromotionResult
    from crossray_jobs.pipelines.promote import RollbackResult as RollbackResult
    from crossray_jobs.pipelines.promote import promote_version as promote_version
    from crossray_jobs.pipelines.promote import rollback_version as rollback_version
    from crossray_jobs.pipelines.remove import RemovalResult as RemovalResult
    from crossray_jobs.pipelines.remove import RestorationResult as RestorationResult
    from crossray_jobs.pipelines.remove import remove_items as remove_items
    from crossray_jobs.pipelines.remove import restore_items as restore_items
    from crossray_jobs.pipelines.run import RunResult as RunResult
    from crossray_jobs.pipelines.run import run_pipeline as run_pipeline
    from crossray_jobs.pipelines.search import SearchResult as SearchResult
    from crossray_jobs.pipelines.search import search_index as search_index
    from crossray_jobs.pipelines.status import StatusResult as StatusResult
    from crossray_jobs.pipelines.status import get_status as get_status
    from crossray_jobs.pipelines.train.driver import TrainingResult as TrainingResult
    from crossray_jobs.pipelines.train.driver import train_model as train_model

_EXPORTS = {
    "console": ["show_progress"],
    "context": ["share_ray_session"],
    "pipelines.audit": ["AuditResult", "audit_dataset"],
    "pipelines.compare": ["ComparisonResult", "compare_models"],
    "pipelines.embed": ["EmbeddingResult", "embed_dataset"],
    "pipelines.evaluate": ["EvaluationResult", "evaluate_model"],
    "pipelines.garbage_collection": ["GarbageCollectionResult", "collect_garbage"],
    "pipelines.index": ["IndexResult", "build_index"],
    "pipelines.prepare": ["PreparationResult", "prepare_dataset"],
    "pipelines.promote": ["PromotionResult", "RollbackResult", "promote_version", "rollback_version"],
    "pipelines.remove": ["RemovalResult", "RestorationResult", "remove_items", "restore_items"],
    "pipelines.run": ["RunResult", "run_pipeline"],
    "pipelines.search": ["SearchResult", "search_index"],
    "pipelines.status": ["StatusResult", "get_status"],
    "pipelines.train.driver": ["TrainingResult", "train_model"],
}
_MODULE_BY_NAME = {name: module for module, names in _EXPORTS.items() for name in names}

if not TYPE_CHECKING:  # a type checker would accept any name from a module that has __getattr__
    __all__ = sorted(_MODULE_BY_NAME)

    def __getattr__(name: str) -> Any:
        """Import and return the exported function or class `name` from its module."""
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with use_library_defaults():  # MLflow reads its telemetry setting on import
            return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)

    def __dir__() -> list[str]:
        """Return the exported names, including those that are not imported yet."""
        return __all__
