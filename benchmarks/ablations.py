"""Trains each method on a fifth of RSICD, and compares each with the alternative that its source claims to beat.

    python benchmarks/ablations.py RSICD_DIRECTORY [TRIAL ...]

It trains in this process and evaluates the last epoch on the validation split. It shares the cache in CROSSRAY_HOME
with methods.py.
"""

import argparse
import resource
from dataclasses import replace

import pyarrow as pa
import torch

import benchmark_environment  # noqa: F401
from crossray.data.dataset import Dataset
from crossray.methods import METHODS
from crossray.methods.weighted_sum import select_sampler
from crossray.model.serialization import load_model
from crossray.training.batch_sampler import GlobalBatchSampler
from crossray.training.data_loading import prefetch_batches
from crossray.training.trainer import Trainer
from crossray.training.validation import tune_reranker_weight, validate_model
from crossray.workspace import Workspace
from crossray_cluster.session import RaySession
from crossray_jobs.context import JobContext
from crossray_jobs.pipelines.prepare import load_or_prepare_dataset
from crossray_jobs.pipelines.train.activation_cache import ActivationCachePlan
from crossray_jobs.pipelines.train.initial_model import resolve_initial_model
from crossray_jobs.settings_loading import load_settings

TRAINING_ITEM_COUNT = 1747  # a fifth of RSICD's training split
NEW_PROJECTIONS = ["method=selective", "towers.picture=facebook/dinov2-small", "towers.text=bigru", "epochs=6"]
SMALL_BATCH = ["batch_size=4", "epochs=1", "learning_rate=2.5e-5"]
# These trials measure peak memory, which is per process, so run each of them alone.
LARGE_BATCH = ["batch_size=128", "items=256", "epochs=1", "validation_items=16"]
LONG_QUEUE = ["methods.momentum.momentum=0.99", "methods.momentum.queue_size=2048"]
TRIALS = {
    **{method: [f"method={method}"] for method in METHODS},
    "momentum-long-queue": ["method=momentum", *LONG_QUEUE],
    "momentum-with-contrastive": ["training.method.momentum=1", "training.method.contrastive=1", *LONG_QUEUE],
    "mutual-without-graphs": ["method=mutual", "methods.mutual.graph_weight=0"],
    "new-selective": NEW_PROJECTIONS,
    "new-hardest": [*NEW_PROJECTIONS, "methods.selective.mining=hardest"],
    "small-contrastive": SMALL_BATCH,
    "small-momentum": [*SMALL_BATCH, "method=momentum"],
    **{f"large-{method}": [*LARGE_BATCH, f"method={method}"] for method in ("late", "graph")},
}


def run_trial(context: JobContext, training: Dataset, validation: Dataset) -> dict:
    """Train on `training` with the settings of `context`, and return the last epoch's metrics on `validation`."""
    all_items = replace(training, items=pa.concat_tables([training.items, validation.items]))
    initial_model = resolve_initial_model(context, all_items)
    cache_plan = ActivationCachePlan(context, initial_model, all_items)
    cache_plan.fill_caches()
    loader, options = cache_plan.create_loader(training), context.settings.get_method_options()
    sampler = GlobalBatchSampler.from_pairs(loader.pairs, context.settings.training, select_sampler(options))
    trainer = Trainer(load_model(initial_model), options, sampler, torch.device("cpu"), context.precision)
    raw_batches = (
        loader.read_batch(sampler.sample_batch(step), rank=0, world_size=1) for step in range(sampler.step_count)
    )
    for batch in prefetch_batches(trainer, loader, raw_batches):
        trainer.run_step(batch)
    evaluate = tune_reranker_weight if trainer.model.reranker else validate_model
    return evaluate(trainer, cache_plan.create_loader(validation))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rsicd")
    parser.add_argument("trials", nargs="*", default=list(TRIALS), help=", ".join(TRIALS))
    options = parser.parse_args()
    with RaySession() as session:
        for name in options.trials:
            context = JobContext(Workspace.current(), session, load_settings(None, ["epochs=2", *TRIALS[name]]))
            dataset, settings = load_or_prepare_dataset(context, options.rsicd), context.settings.training
            training = dataset.select_training_items().sample_items(settings.items or TRAINING_ITEM_COUNT)
            validation = dataset.select_split("validation").sample_items(settings.validation_items)
            report = run_trial(context, training, validation)
            recall = f"{report['mean_recall']:.2f}"
            if vector_report := report.get("without_reranking"):
                recall += f" at a mix of {report['mix']}, {vector_report['mean_recall']:.2f} without reranking"
            print(f"{name}: mean recall {recall}; mAP {report['map']:.1f}", flush=True)
    peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"Peak memory {peak_gib:.1f} GiB, with micro-batches sized for a worker that has 8 GiB")


if __name__ == "__main__":
    main()
