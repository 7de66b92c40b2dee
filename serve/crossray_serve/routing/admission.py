"""Admission control. It limits a queue by its duration, since no fixed length suits every model and machine."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from crossray_serve.errors import OverloadedError

_SHORT_QUEUE_TOLERANCE = 1.25
_INITIAL_SECONDS_PER_INPUT = 0.05
_MAX_BATCH_SIZE = 64
_SMOOTHING_PER_INPUT = 0.1  # the weight of one input in the moving average of the seconds per input


class AdmissionController:
    """Rejects calls to one encoder when its pending inputs would take longer than `max_queue_seconds`.

    A queue of fewer than `short_queue_length` inputs may take 25% longer, so that a brief slowdown rejects nothing.
    Half that many inputs are always admitted. That must exceed the autoscaler's target for ongoing requests, or a
    slow encoder would never get a second replica.
    """

    def __init__(self, max_queue_seconds: float, short_queue_length: int) -> None:
        self._max_queue_seconds = max_queue_seconds
        self._short_queue_length = short_queue_length
        self._seconds_per_input = _INITIAL_SECONDS_PER_INPUT
        self.pending_count = 0

    @property
    def is_full(self) -> bool:
        """Whether one more input would exceed the queue's time limit."""
        if self.pending_count < self._short_queue_length // 2:
            return False
        tolerance = _SHORT_QUEUE_TOLERANCE if self.pending_count < self._short_queue_length else 1
        return (self.pending_count + 1) * self._seconds_per_input > self._max_queue_seconds * tolerance

    @property
    def batch_size(self) -> int:
        """How many inputs of a large request to send in one call, so that it fills at most a third of the queue."""
        return max(1, min(_MAX_BATCH_SIZE, int(self._max_queue_seconds / 3 / self._seconds_per_input)))

    @contextmanager
    def admit_inputs(self, input_count: int, already_admitted: bool = False) -> Iterator[None]:
        """Count `input_count` inputs as pending during the block, and update the estimated seconds per input.

        Raises `OverloadedError` if the queue is full, unless the inputs continue a request that is `already_admitted`.
        """
        if self.is_full and not already_admitted:
            raise OverloadedError
        self.pending_count += input_count
        start_time, queue_length = time.monotonic(), self.pending_count
        try:
            yield
            # By Little's law, a call's latency divided by the queue length at its arrival is the time per input.
            latency = min(time.monotonic() - start_time, 2 * self._max_queue_seconds + 1)
            weight = min(1, _SMOOTHING_PER_INPUT * input_count)
            self._seconds_per_input += weight * (latency / queue_length - self._seconds_per_input)
        finally:
            self.pending_count -= input_count
