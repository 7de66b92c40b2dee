"""Runs the pipelines in the test process, for one model name. The data is too small for them to start Ray."""

import json
import time
from contextlib import contextmanager

import crossray_jobs
from crossray.registry import versions
from crossray.registry.runs import TrackingRun
from crossray.storage import scope_shared_locks
from crossray.workspace import Workspace
from crossray_jobs.context import JobContext, share_ray_session
from crossray_jobs.pipelines.prepare import load_or_prepare_dataset
from crossray_jobs.settings_loading import load_settings
from helpers.synthetic_data import generate_bar_rows, write_parquet

ROWS = [
    {**row, "price": index, "group": row["id"][:-2] if index < 3 else None}
    for index, row in enumerate(generate_bar_rows(3))
]
API_KEY = "a-test-key"
MARKUP = "<img src=x onerror=\"document.title='run'\">"

# For each command: its API function, and the names of its positional arguments.
_PIPELINES = {
    "prepare": ("prepare_dataset", "data"),
    "train": ("train_model", "data", "name"),
    "run": ("run_pipeline", "data", "name"),
    "evaluate": ("evaluate_model", "model", "data", "split"),
    "compare": ("compare_models", "models", "data", "split", "plot"),
    "audit": ("audit_dataset", "model", "data", "top", "out"),
    "embed": ("embed_dataset", "model", "data", "out"),
    "index": ("build_index", "model", "data"),
    "promote": ("promote_version", "model", "force"),
    "rollback": ("rollback_version", "name"),
    "status": ("get_status", "name"),
    "remove": ("remove_items", "name", "ids", "group", "item"),
    "restore": ("restore_items", "name", "ids", "group", "item"),
    "gc": ("collect_garbage", "dry_run"),
}


class FakeRaySession:
    """A session for one CPU machine that fails if a pipeline tries to start Ray."""

    is_embedded, has_gpus, best_precision = True, False, "fp32"

    def run_on_worker(self, function, use_all_cores=False):
        return function()


class WorkspaceHarness:
    """The model `shop` in the current workspace, with `ROWS` as its data."""

    def __init__(self, directory, base_model):
        self.directory, self.base_model, self.workspace = directory, base_model, Workspace.current()
        self.data = self.write_rows(ROWS)

    def __call__(self, command, *arguments, sets=(), config=None):
        """Run the API function of `command` with the `--set` values `sets`, and return the result as a dictionary."""
        function_name, *parameter_names = _PIPELINES[command]
        keywords = dict(zip(parameter_names[: len(arguments)], arguments, strict=True))
        if sets or config:
            keywords["settings"] = load_settings(config, sets)
        with self.use_fake_session():
            return getattr(crossray_jobs, function_name)(**keywords).to_dict()

    @contextmanager
    def use_fake_session(self):
        with share_ray_session(FakeRaySession()):
            yield

    def write_rows(self, rows):
        return str(write_parquet(self.directory / f"rows-{time.time_ns()}.parquet", rows))

    def create_context(self, *sets, config=None):
        return JobContext(self.workspace, FakeRaySession(), load_settings(config, sets))

    def register_version(self, model, indexed=True):
        """Register the model directory `model` as if it had been trained on `ROWS`, and return its reference."""
        with scope_shared_locks():
            dataset = load_or_prepare_dataset(self.create_context(), self.data)
        tags = {"method": versions.PRETRAINED_METHOD}
        if model != self.base_model:
            tags = {
                "method": "contrastive",
                versions.DATASET_TAG: dataset.directory.name,
                versions.INITIAL_MODEL_TAG: str(self.base_model),
            }
        run = TrackingRun(self.workspace, "shop", str(time.time_ns()), {}, dataset.summary)
        reference = f"shop/{versions.register_version(self.workspace, 'shop', model, run.id, tags)}"
        if indexed:
            self("index", reference, self.data)
        return reference

    def promote(self, reference, force=False, **options):
        return self("promote", reference, force, **options)

    def search(self, reference, filter="{}", **options):
        """Return all hits for the text "red" as dictionaries. `filter` is a dictionary or its JSON."""
        conditions = json.loads(filter) if isinstance(filter, str) else filter
        with self.use_fake_session():
            result = crossray_jobs.search_index(
                reference, text="red", k=1000, distinct=False, filter=conditions, **options
            )
        return result.to_dict()["hits"]

    def list_served_ids(self, filter="{}"):
        return {hit["id"] for hit in self.search("shop", filter=filter)}

    def list_history(self):
        return [(record["action"], record["version"]) for record in self("status", "shop")["history"]]
