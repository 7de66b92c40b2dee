"""The service's settings and API key, and the checks on them that run before any costly work starts."""

import ipaddress
import os
import socket
from dataclasses import dataclass

from crossray.errors import UserError
from crossray.settings import setting, validate_settings

SHUTDOWN_TIMEOUT_SECONDS = 20  # for the requests that are in progress when the service stops


@dataclass(frozen=True)
class ServingSettings:
    """Settings of the HTTP service. Those for replicas apply separately to the text encoder and the image encoder."""

    host: str = setting(
        "127.0.0.1",
        "The address that `run` and `serve` listen on. Any address but loopback needs `CROSSRAY_API_KEY` or `public`. "
        "`deploy` listens on every interface.",
    )
    port: int = setting(8000, "The port to listen on.", minimum=1, maximum=65535)
    public: bool = setting(False, "Whether anyone who can reach the service may use it without an API key.")
    queue_seconds: float = setting(
        0.8, "The maximum estimated duration of an encoder's queue. Beyond it, requests get status 429.", above=0
    )
    min_replicas: int = setting(1, "The minimum number of replicas of each encoder.", minimum=1)
    max_replicas: int | None = setting(
        None,
        "The maximum number of replicas of each encoder.",
        default_description="two per node, or one per four cores on larger nodes; on GPUs, what fits in half of them",
        minimum=1,
    )
    target_ongoing_requests: float = setting(
        3, "The average number of requests in progress per replica above which an encoder adds replicas.", above=0
    )
    upscale_delay_s: float = setting(5, "How many seconds high load must last before a replica is added.", minimum=0)
    downscale_delay_s: float = setting(
        120, "How many seconds low load must last before a replica is removed.", minimum=0
    )
    max_batch_size: int = setting(
        32, "The maximum number of queries in one forward pass. An int8 encoder takes at most 4.", minimum=1
    )
    gpus_per_replica: float = setting(
        0.25,
        "The fraction of a GPU for each encoder replica, if the cluster has GPUs. With 0, the service runs on CPUs.",
        minimum=0,
        maximum=1,
    )
    index_gib: float = setting(
        4,
        "The size in GiB up to which each encoder replica holds the entire index. A larger index is served by "
        "separate replicas for each shard.",
        minimum=0,
    )
    shard_replicas: int = setting(1, "The number of replicas of each shard that is served separately.", minimum=1)
    ingress_replicas: int = setting(2, "The number of ingress replicas of a service that `deploy` starts.", minimum=1)

    def __post_init__(self) -> None:
        validate_settings(self, "serving")


def get_api_key() -> str | None:
    """Return the value of `CROSSRAY_API_KEY`, or None if it is unset or empty."""
    return os.environ.get("CROSSRAY_API_KEY") or None


def require_api_key() -> str:
    """Return the API key for a deployed service. Raises `UserError` if there is none."""
    api_key = get_api_key()
    if not api_key:
        raise UserError(
            "A deployed service listens on the cluster's network and needs an API key. Set CROSSRAY_API_KEY in the "
            "environment of the head node; `submit` never sends it."
        )
    return api_key


def validate_address(settings: ServingSettings, must_be_free: bool) -> None:
    """Raise `UserError` if `settings.host` is unknown, or is not loopback while the service has no key nor is public.

    With `must_be_free`, also check that the port can be bound. On a joined cluster, Ray Serve itself may hold it.
    """
    try:
        family, socket_type, _, _, address = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)[
            0
        ]
        if not ipaddress.ip_address(address[0]).is_loopback and not (get_api_key() or settings.public):
            raise UserError(
                f"Serving on {settings.host} opens the service to the network; set CROSSRAY_API_KEY, or add --public."
            )
        if must_be_free:
            with socket.socket(family, socket_type) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
                probe.bind(address)
    except OSError as error:
        raise UserError(
            f"Cannot listen on {settings.host}:{settings.port} ({error.strerror}); choose another --port or --host."
        ) from None
