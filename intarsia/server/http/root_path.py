"""Serves the routes under the prefix at which a proxy offers them."""

from starlette.types import ASGIApp, Receive, Scope, Send


class RootPathMiddleware:
    """Tells the app its prefix. A route then answers with it and without, so the proxy may strip it or keep it.

    uvicorn's own option would put the prefix before every path, even one that has it already.
    """

    def __init__(self, app: ASGIApp, root_path: str) -> None:
        self._app = app
        self._root_path = root_path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["root_path"] = self._root_path
        await self._app(scope, receive, send)
