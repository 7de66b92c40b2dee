"""Trains in a Ray that this program starts, and then cancels a second run. test_session.py runs this."""

import logging
import os
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import ray
import ray.data
import ray.train

from crossray.progress import use_progress_display
from crossray_cluster.session import RaySession
from crossray_jobs import train_model

CHECKING_METHOD = """
import os
from crossray.methods.contrastive import Contrastive

class Checking(Contrastive):
    def forward(self, batch):
        assert os.environ["CROSSRAY_RETRY_SECONDS"] == "17" and os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"
        return super().forward(batch)
"""


def get_caller_state():
    log_levels = [logging.getLogger(name).level for name in ("ray", "ray.data", "ray.train")]
    return dict(os.environ), log_levels, repr(ray.data.DataContext.get_current())


def read_worker_variable():
    import crossray  # noqa: F401 (applies the forwarded variables)

    return os.environ.get("CROSSRAY_RETRY_SECONDS")


@contextmanager
def interrupt_at_first_loss(title, total, unit):
    def report_progress(completed_count, detail=""):
        if detail.startswith("loss ") and unit == "steps":
            raise KeyboardInterrupt

    yield report_progress


data, base_model = sys.argv[1:]
Path("checking_method.py").write_text(CHECKING_METHOD)
sys.path.append(str(Path.cwd()))
with RaySession() as session:  # its token must not remain cached when the program calls `ray.init`
    session.start()
ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=2**28, logging_level=logging.ERROR)
os.environ["CROSSRAY_RETRY_SECONDS"] = "17"  # after `ray.init`, so that the workers do not inherit it
ray.data.DataContext.get_current().max_errored_blocks = 5
expected_state = get_caller_state()

with RaySession() as session:
    assert session.is_embedded
    assert session.run_on_worker(read_worker_variable, use_all_cores=True) == "17"
    assert session.create_dataset([{"value": 1}]).context.max_errored_blocks == 0
assert train_model(data, name="shop", base=base_model, epochs=1, method="checking_method:Checking").version == 1
assert ray.is_initialized() and get_caller_state() == expected_state

with suppress(KeyboardInterrupt), use_progress_display(interrupt_at_first_loss):
    train_model(data, name="shop", base=base_model, epochs=200, settings={"training.patience": 200})
deadline = time.monotonic() + 60
while ray.available_resources().get("CPU") != 2:
    assert time.monotonic() < deadline, "the interrupted run still holds its workers"
    time.sleep(0.5)
assert len(list(Path("workspace/runs").glob("*/model"))) == 0, "the interrupted run has finished instead of stopping"
ray.shutdown(wait_for_processes=True)
