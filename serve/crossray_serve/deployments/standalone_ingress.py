"""The ingress for one machine. It runs its own HTTP server, which saves Ray Serve's proxy process and a hop."""

import asyncio
import socket

import uvicorn

from crossray_serve.api.middleware import AccessPolicy
from crossray_serve.deployments.ingress import Ingress
from crossray_serve.settings import SHUTDOWN_TIMEOUT_SECONDS, ServingSettings

_KEEP_ALIVE_SECONDS = 90
_BACKLOG = 2048


class StandaloneIngress(Ingress):
    """An ingress replica that listens on `settings.host` and `settings.port` with uvicorn."""

    async def __init__(  # type: ignore[misc]
        self, service_name: str, policy: AccessPolicy, settings: ServingSettings
    ) -> None:
        await super().__init__(service_name, policy, settings)
        config = uvicorn.Config(
            self.__serve_build_asgi_app__(),
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
        )
        family, *_, address = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)[0]
        server_socket = socket.create_server(address, family=family, backlog=_BACKLOG)
        server_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self._server = uvicorn.Server(config)
        self._server_task = asyncio.create_task(self._server.serve([server_socket]))

    async def __del__(self) -> None:
        """Stop the server once its requests have finished. Ray Serve awaits this when it stops the replica."""
        self._server.should_exit = True
        await self._server_task
