"""The state that all `RaySession` objects of a process share: its environment and its one connection to Ray."""

import logging
import os
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

from crossray import environment
from crossray.errors import UserError
from crossray.logs import is_verbose
from crossray_cluster import ray_compat
from crossray_cluster.connection import connect_to_ray
from crossray_cluster.local import run_local_ray

# Who runs Ray: Crossray inside this process, a cluster that Crossray has joined, or the calling program.
ConnectionMode = Literal["local", "joined", "external"]

_QUIET_DEFAULTS = {"RAY_DATA_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}
# Every Ray Data actor pool logs a harmless internal error. This setting is not sent to the workers of an external Ray,
# since each would announce it in the calling program's output.
_CORE_LOG_DEFAULTS = {"RAY_BACKEND_LOG_LEVEL": "fatal"}
# Ray, MLflow, torch, transformers and scikit-learn set variables with these prefixes when they are imported or started.
_LIBRARY_PREFIXES = ("RAY_", "PYTHONBREAKPOINT", "_MLFLOW", "TORCH", "TRITON", "TOKENIZERS_", "KMP_")


class SharedRuntime:
    """A reference-counted connection to Ray. The last session to exit undoes what all overlapping sessions changed."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._session_count = 0
        self._cleanup = ExitStack()
        self._started_mode: ConnectionMode | None = None
        self._inherited_variables: dict[str, str] = {}

    @contextmanager
    def acquire(self) -> Iterator[None]:
        """Count one session, and apply Crossray's environment defaults until the last session exits."""
        with self._lock:
            if not self._session_count:
                self._apply_environment_defaults()
            self._session_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._session_count -= 1
                if not self._session_count:
                    self._started_mode, self._inherited_variables = None, {}
                    self._cleanup.close()

    @property
    def is_connected(self) -> bool:
        """Whether this process is connected to Ray. This does not import Ray."""
        with self._lock:
            return "ray" in sys.modules and sys.modules["ray"].is_initialized()

    @property
    def mode(self) -> ConnectionMode:
        """The mode of the current connection, or of the one that `connect` would open."""
        with self._lock:
            if self._started_mode:
                return self._started_mode
            if self.is_connected:
                return "external"
            return "local" if os.environ.get("RAY_ADDRESS", "") in ("", "local") else "joined"

    def connect(self, worker_variables: Mapping[str, str]) -> None:
        """Start or join Ray unless this process is connected. A joined cluster's workers get `worker_variables`."""
        with self._lock:
            if not self._session_count:
                raise RuntimeError("RaySession must be entered before it starts Ray: use `with RaySession()`.")
            mode = self.mode
            if mode == "external" and ray_compat.is_ray_client():
                raise UserError(
                    "Ray Client (ray://) cannot run Ray Data jobs. Run this program on a node of the cluster, or use "
                    "`crossray submit -- COMMAND`."
                )
            if mode == "external" or self._started_mode:
                return
            if mode == "local":
                self._cleanup.enter_context(run_local_ray())
            else:
                self._join_cluster(os.environ["RAY_ADDRESS"], worker_variables)
            self._started_mode, self._inherited_variables = mode, environment.pack_forwarded_variables()

    def get_runtime_env(self, variables: Mapping[str, str] | None = None) -> dict[str, Any] | None:
        """Return a `runtime_env` with `variables` and the settings that workers do not inherit, or None if empty."""
        settings = environment.pack_forwarded_variables()
        if self.mode == "external":
            settings |= {name: os.environ.get(name, value) for name, value in _QUIET_DEFAULTS.items()}
        elif settings == self._inherited_variables:
            settings = {}
        env_vars = {**settings, **(variables or {})}
        return {"env_vars": env_vars} if env_vars else None

    def silence_logger(self, name: str) -> None:
        """Silence one of Ray's loggers, unless logging is verbose, until the last session exits.

        Crossray raises its own error for a failure, and Ray's session logs keep the details.
        """
        logger, level = logging.getLogger(name), logging.INFO if is_verbose() else logging.CRITICAL
        with self._lock:
            if logger.level != level:
                self._cleanup.callback(logger.setLevel, logger.level)
                logger.setLevel(level)

    def _apply_environment_defaults(self) -> None:
        """Disable the libraries' telemetry and progress output, and register the reversal for the last exit."""
        snapshot = dict(os.environ)
        environment.configure_process()
        for name, value in (_QUIET_DEFAULTS | _CORE_LOG_DEFAULTS).items():
            os.environ.setdefault(name, value)
        changed_names = [name for name, value in os.environ.items() if snapshot.get(name) != value]
        self._cleanup.callback(_restore_variables, snapshot, changed_names)
        self._cleanup.callback(_restore_library_variables, snapshot)

    def _join_cluster(self, address: str, worker_variables: Mapping[str, str]) -> None:
        """Connect to the cluster at `address`, whose workers get `worker_variables` and the forwarded settings."""
        from ray.exceptions import AuthenticationError

        if address.startswith(("http", "ray://")):
            raise UserError(f"RAY_ADDRESS={address} is for remote clients; use `crossray submit -- COMMAND`.")
        # A submitted job already has the forwarded variables, and Ray rejects a second value for them.
        is_submitted = environment.FORWARDED_VARIABLE in os.environ
        variables = {**worker_variables, **({} if is_submitted else environment.pack_forwarded_variables())}
        try:
            self._cleanup.enter_context(connect_to_ray(address, runtime_env={"env_vars": variables}))
        except (ConnectionError, AuthenticationError) as error:
            raise UserError(f"Cannot join Ray at RAY_ADDRESS={address}: {error}") from None


def _restore_variables(snapshot: Mapping[str, str], names: Iterable[str]) -> None:
    """Reset the environment variables `names` to their values in `snapshot`, or unset those that it lacks."""
    for name in names:
        if name in snapshot:
            os.environ[name] = snapshot[name]
        else:
            os.environ.pop(name, None)


def _restore_library_variables(snapshot: Mapping[str, str]) -> None:
    """Reset the variables that Ray and other libraries set to `snapshot`, and keep the calling program's changes."""
    names = [name for name in os.environ if name.startswith(_LIBRARY_PREFIXES) and name != "RAY_ADDRESS"]
    _restore_variables(snapshot, names)


shared_runtime = SharedRuntime()
