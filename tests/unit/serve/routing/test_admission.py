import time

import pytest

from crossray_serve.errors import OverloadedError
from crossray_serve.routing.admission import AdmissionController


@pytest.mark.parametrize(("seconds_per_input", "expected_capacity"), [(0.01, 99), (0.1, 9), (0.2, 6), (5, 4)])
def test_queue_capacity_follows_measured_latency(monkeypatch, seconds_per_input, expected_capacity):
    admission, now = AdmissionController(max_queue_seconds=0.995, short_queue_length=8), 0.0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    with admission.admit_inputs(10):
        now += 10 * seconds_per_input
    with admission.admit_inputs(expected_capacity - 1), admission.admit_inputs(1):
        assert admission.pending_count == expected_capacity
        with pytest.raises(OverloadedError), admission.admit_inputs(1):
            pass
    assert admission.pending_count == 0
