"""Serving of an index that is too large for one replica: each shard is a deployment, and a search calls them all."""

import asyncio
import time
from functools import cached_property
from typing import Any

from ray.exceptions import RayActorError

from crossray.errors import ServiceUnavailableError
from crossray.index.shard import Candidate, Shard, ShardQuery, StoredItem
from crossray.release.release import Release
from crossray_cluster.ray_compat import configure_replica, get_threadsafe_handle
from crossray_serve.routing.routing_state import SHARD_NAME

_CALL_TIMEOUT_SECONDS = 10  # for all shards together
_MIN_RESULT_TIMEOUT_SECONDS = 0.1


class ShardDeployment:
    """A replica that holds the shard `shard_index` of `release`'s index."""

    def __init__(self, release: Release, shard_index: int) -> None:
        configure_replica()
        self._shard = Shard(release.snapshot, shard_index, release.tombstones_file)

    async def find_item(self, item_id: str) -> StoredItem | None:
        """Return the item `item_id`, or None if this shard does not serve it."""
        return await asyncio.to_thread(self._shard.find_item, item_id)

    async def search(self, query: ShardQuery) -> list[Candidate]:
        """Return this shard's best candidates for `query`."""
        return await asyncio.to_thread(self._shard.search, query)

    async def ping(self) -> None:
        """Do nothing. A response shows that the replica is alive."""


class RemoteShardSet:
    """A `ShardSet` whose shards are the Ray Serve applications `application_names`. Its methods block."""

    def __init__(self, application_names: list[str]) -> None:
        self._application_names = application_names

    @cached_property
    def _handles(self) -> list[Any]:
        """The handle of each shard's deployment, created on first use."""
        return [get_threadsafe_handle(SHARD_NAME, name) for name in self._application_names]

    def find_item(self, item_id: str) -> list[StoredItem | None]:
        """Return each shard's result of looking up `item_id`."""
        return self._call_all_shards("find_item", item_id)

    def search(self, query: ShardQuery) -> list[list[Candidate]]:
        """Return each shard's candidates for `query`."""
        return self._call_all_shards("search", query)

    def ping_shards(self) -> None:
        """Raise `ServiceUnavailableError` unless every shard responds."""
        self._call_all_shards("ping")

    def _call_all_shards(self, method_name: str, *arguments: object) -> list[Any]:
        """Call a method of `ShardDeployment` on all shards concurrently, and return their results in order."""
        deadline = time.monotonic() + _CALL_TIMEOUT_SECONDS
        methods = [getattr(handle, method_name) for handle in self._handles]
        responses = [method.remote(*arguments) for method in methods]

        def get_remaining_seconds() -> float:
            """Return the time until the deadline, but enough to fetch a result that is ready."""
            return max(_MIN_RESULT_TIMEOUT_SECONDS, deadline - time.monotonic())

        def get_result(shard_index: int) -> Any:
            """Wait for the response of the shard `shard_index`."""
            try:
                return responses[shard_index].result(timeout_s=get_remaining_seconds())
            except RayActorError:  # retry once, since the shard may have another replica
                responses[shard_index] = methods[shard_index].remote(*arguments)
                return responses[shard_index].result(timeout_s=get_remaining_seconds())

        try:
            return [get_result(shard_index) for shard_index in range(len(methods))]
        except Exception as error:  # whatever the cause, the hits of only some shards would be a wrong result
            for response in responses:
                response.cancel()
            raise ServiceUnavailableError("A shard of the index is unavailable; try again shortly.") from error
