"""FastAPI, Starlette and other ASGI applications: ``app.add_middleware(WorkspaceMiddleware)``."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from ._setup import Config, Setup

__all__ = ["WorkspaceMiddleware"]


class WorkspaceMiddleware:
    """Makes each request, and each WebSocket connection, one cycle of a workspace.

    Synchronous handlers are reached too, since they run in a copy of the request's context. They
    share the event loop's arena, so a thread pool does not multiply the cache.
    """

    def __init__(
        self,
        app: Callable[..., Awaitable[None]],
        config: Config = None,
        *,
        id: str = "request",
        **options: Any,
    ) -> None:
        self.app = app
        self._workspace = Setup.of(id, config, options).workspace()

    async def __call__(self, scope: Mapping[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send)
        with self._workspace:
            await self.app(scope, receive, send)
