"""Starts and stops Ray twice: in an event loop, and from a thread that exits first. test_session.py runs this."""

import asyncio
import faulthandler
import logging
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import ray  # before the session, so that Ray has already read its environment variables

from crossray_cluster.session import RaySession


def get_process_state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
    streams = sys.stdout, sys.stderr, faulthandler.is_enabled()
    return dict(os.environ), handlers, Path.cwd(), streams, logging.getLogger("ray").level


def get_node_address():
    return ray.get(ray.remote(lambda: ray.util.get_node_ip_address()).remote())


async def run_in_event_loop():
    with RaySession() as session:
        assert not ray.is_initialized()
        session.start()
        assert get_node_address() == "127.0.0.1"
        return subprocess.Popen(["sleep", "600"])


def start_nested_session():
    with RaySession() as session:
        session.start()


received_signals = []
signal.signal(signal.SIGTERM, lambda number, frame: received_signals.append(number))
expected_state = get_process_state()

unrelated_process = asyncio.run(run_in_event_loop())
assert unrelated_process.poll() is None
unrelated_process.kill()
unrelated_process.wait()
assert not ray.is_initialized() and get_process_state() == expected_state

with RaySession():
    thread = threading.Thread(target=start_nested_session)
    thread.start()
    thread.join()
    assert ray.is_initialized() and get_node_address() == "127.0.0.1"
    signal.raise_signal(signal.SIGTERM)
assert not ray.is_initialized() and get_process_state() == expected_state
signal.raise_signal(signal.SIGTERM)
assert received_signals == [signal.SIGTERM] * 2
