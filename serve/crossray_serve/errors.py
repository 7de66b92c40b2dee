"""The errors that only the service raises."""

from crossray.errors import SystemFailure, UserError


class OverloadedError(UserError):
    """A queue or buffer is full. The client gets status 429."""

    def __init__(self) -> None:
        super().__init__("The service is overloaded; try again shortly.")


class VersionMismatchError(UserError):
    """A request's `model` pins a version that is not being served. The client gets status 409."""


class RoutingStateError(SystemFailure):
    """The routing state is unavailable or corrupt, or another version of Crossray wrote it."""
