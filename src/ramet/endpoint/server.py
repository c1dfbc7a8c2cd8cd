"""The HTTP server, in a thread of its own. A request's key says which inbox it goes to."""

import asyncio
import secrets
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from ramet.config.judge import LOOPBACK
from ramet.endpoint.inbox import Call, Inbox, ended
from ramet.endpoint.protocol import ApiError, completion_body, read_request, stream_events
from ramet.errors import UsageError

BODY_BYTES = 2**24
ANY_KEY = ""
"""The inbox under this key takes every request that is addressed to this machine."""
HUNG_UP = 499


class Server:
    """Serves /v1/chat/completions and /v1/models."""

    def __init__(self, model: str, host: str = "127.0.0.1", port: int = 0) -> None:
        self.model = model
        self._inboxes: dict[str, Inbox] = {}
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, port), family=family, backlog=4096)
        except (OSError, OverflowError) as error:
            raise UsageError(f"Cannot listen on {host}, port {port} ({error}).") from None
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        address = f"[{host}]" if ":" in host else host
        self.base_url = f"http://{address}:{listener.getsockname()[1]}/v1"
        routes = [
            Route("/v1/chat/completions", self._complete, methods=["POST"]),
            Route("/v1/models", self._list_models),
            Route("/v1/models/{name:path}", self._describe_model),
        ]
        handlers = {ApiError: _refuse, HTTPException: _refuse}
        config = uvicorn.Config(
            Starlette(routes=routes, exception_handlers=handlers),
            log_config=None,
            log_level="error",
            lifespan="off",
            ws="none",
            backlog=4096,
            timeout_graceful_shutdown=1,
            timeout_keep_alive=15,  # Longer than clients keep one, so that none closes under them.
        )
        self._uvicorn = uvicorn.Server(config)
        self._thread = threading.Thread(
            target=self._uvicorn.run, args=[[listener]], name="endpoint", daemon=True
        )
        self._thread.start()

    @contextmanager
    def admitting(self, inbox: Inbox, key: str | None = None) -> Iterator[str]:
        """Gives the key that leads to the inbox until the context ends. By default it is random."""
        key = f"sk-{secrets.token_hex(24)}" if key is None else key
        self._inboxes[key] = inbox
        try:
            yield key
        finally:
            del self._inboxes[key]
            inbox.close()

    def close(self) -> None:
        self._uvicorn.should_exit = True
        self._thread.join()

    def _inbox(self, request: Request) -> Inbox:
        """Without a key, a web page could reach the server under a host name of its own."""
        key = request.headers.get("authorization", "").removeprefix("Bearer ").strip()
        inbox = self._inboxes.get(key) if key else None
        if inbox is None and request.url.hostname in LOOPBACK and "origin" not in request.headers:
            inbox = self._inboxes.get(ANY_KEY)
        if inbox is None:
            raise ended()
        return inbox

    async def _complete(self, request: Request) -> Response:
        inbox = self._inbox(request)
        try:
            chat = read_request(await _read_body(request))
        except ClientDisconnect:
            return Response(status_code=HUNG_UP)
        call = inbox.put(chat, is_retry=request.headers.get("x-stainless-retry-count", "0") != "0")
        if not await _is_answered(call, request):
            call.is_abandoned = True
            return Response(status_code=HUNG_UP)
        completion = completion_body(call.answer.result(), self.model)
        if not chat.stream:
            return JSONResponse(completion)
        events = stream_events(
            completion, with_usage=bool(chat.stream_options.get("include_usage"))
        )
        return Response("".join(events), media_type="text/event-stream")

    async def _list_models(self, request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [self._card(request)]})

    async def _describe_model(self, request: Request) -> Response:
        return JSONResponse(self._card(request))

    def _card(self, request: Request) -> dict[str, Any]:
        self._inbox(request)
        return {"id": self.model, "object": "model", "created": 0, "owned_by": "ramet"}


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > BODY_BYTES:
            raise ApiError(f"A request has at most {BODY_BYTES:,} bytes.", "too_large", status=413)
    return bytes(body)


async def _is_answered(call: Call, request: Request) -> bool:
    """Waits for the answer, or for the caller to hang up."""
    loop, done = asyncio.get_running_loop(), asyncio.Event()
    call.answer.add_done_callback(lambda _: loop.is_closed() or loop.call_soon_threadsafe(done.set))
    hanging_up = asyncio.ensure_future(request.receive())
    hanging_up.add_done_callback(lambda _: done.set())
    await done.wait()
    return hanging_up.cancel()


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = "ramet serves only POST /v1/chat/completions and GET /v1/models."
        error = ApiError(message, "unknown_url", status=error.status_code)
    assert isinstance(error, ApiError)
    return JSONResponse(error.body(), error.status)
