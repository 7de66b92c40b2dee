"""The training pipeline: `driver` plans a run, `fit` starts it on Ray Train, and `worker` runs its loop."""
