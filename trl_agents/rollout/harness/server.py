"""The HTTP server through which outside agents call the policy."""

import asyncio
import os
import socket
import threading
import urllib.request
from contextlib import ExitStack
from functools import partial

import uvicorn
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from trl_agents._utils.errors import RefusedCall
from trl_agents._utils.hashing import checksum
from trl_agents.rollout.harness.api_replies import error_body, error_event, reply_body, reply_events
from trl_agents.rollout.harness.api_requests import API, ApiRequest, read_request
from trl_agents.rollout.harness.call_log import HIDDEN_KEY, Attempt, CallLog, episode_is_over

KEEP_ALIVE_SECONDS = 5.0
_CLOSING_SECONDS = 2
# Frameworks pool their connections globally, and one would outlast the event loop of the episode that opened it.
_CLOSE = {"connection": "close"}
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache"), (b"connection", b"close")]


class PolicyServer:
    """Serves on a free port in its own thread. A request needs the API key of a log that was passed to `admit`."""

    def __init__(self, host: str, max_request_bytes: int) -> None:
        self._max_request_bytes = max_request_bytes
        self._logs: dict[str, CallLog] = {}
        is_ipv6 = ":" in host
        try:
            listener = socket.create_server((host, 0), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET)
        except OSError as error:
            raise ValueError(f"The Harness's `host` is {host!r}, which cannot be bound: {error}") from None
        self.base_url = f"http://{f'[{host}]' if is_ipv6 else host}:{listener.getsockname()[1]}/v1"
        routes = [
            Route("/v1/chat/completions", partial(self._answer, "chat"), methods=["POST"]),
            Route("/v1/responses", partial(self._answer, "responses"), methods=["POST"]),
            Route("/v1/models", self._list_models),
            Route("/{path:path}", self._refuse_path, methods=["GET", "POST", "PUT", "PATCH", "DELETE"]),
        ]
        config = uvicorn.Config(
            Starlette(routes=routes, exception_handlers={RefusedCall: self._refuse}),
            log_config=None,
            log_level="error",
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=_CLOSING_SECONDS,
        )
        self._server = uvicorn.Server(config)
        self._cleanup = ExitStack()
        _bypass_proxies(host, self._cleanup)
        self._thread = threading.Thread(
            target=self._server.run, args=([listener],), name="trl_agents server", daemon=True
        )
        self._thread.start()

    def admit(self, log: CallLog) -> None:
        self._logs[log.key] = log

    def revoke(self, log: CallLog) -> None:
        self._logs.pop(log.key, None)

    def close(self) -> None:
        self._server.should_exit = True
        self._cleanup.close()
        self._thread.join(2 * _CLOSING_SECONDS)

    def _log_of(self, request: Request) -> CallLog | None:
        _, _, key = request.headers.get("authorization", "").partition(" ")
        return self._logs.get(key.strip())

    def _authorized_log(self, request: Request) -> CallLog:
        log = self._log_of(request)
        if log is None:
            raise episode_is_over()
        return log

    async def _answer(self, api: API, request: Request) -> ASGIApp:
        log = self._authorized_log(request)
        try:
            content = await self._read_body(request)
        except ClientDisconnect:
            return Response(status_code=400)
        # A tool may show the agent its own environment variables, and messages are stored.
        content = content.replace(log.key.encode(), HIDDEN_KEY.encode())
        attempt = Attempt(
            body_checksum=checksum([api, content]),
            idempotency_key=request.headers.get("idempotency-key"),
            says_it_is_a_retry=request.headers.get("x-stainless-retry-count", "0") != "0",
        )
        return partial(_send_answer, log, read_request(api, content), attempt)

    async def _read_body(self, request: Request) -> bytes:
        problem = f"The request is larger than {self._max_request_bytes:,} bytes (`max_request_bytes`)."
        too_large = RefusedCall(problem, code="request_too_large", status=413)
        if int(request.headers.get("content-length", 0)) > self._max_request_bytes:
            raise too_large
        content = bytearray()
        async for piece in request.stream():
            content += piece
            if len(content) > self._max_request_bytes:
                raise too_large
        return bytes(content)

    async def _list_models(self, request: Request) -> Response:
        self._authorized_log(request)
        model = {"id": "policy", "object": "model", "created": 0, "owned_by": "trl_agents"}
        return JSONResponse({"object": "list", "data": [model]}, headers=_CLOSE)

    async def _refuse_path(self, request: Request) -> Response:
        log = self._authorized_log(request)
        path = request.url.path.replace(log.key, HIDDEN_KEY)
        problem = f"There is no {request.method} {path:.80}. POST to /v1/chat/completions or /v1/responses."
        raise RefusedCall(problem, code="unknown_url", status=404)

    async def _refuse(self, request: Request, refusal: Exception) -> Response:
        assert isinstance(refusal, RefusedCall)
        log = self._log_of(request)
        if log:
            log.note_refusal(refusal)
        return _error_response(refusal)


def _error_response(refusal: RefusedCall) -> Response:
    # A client that is still sending its body would lose the error if the connection were closed.
    headers = _CLOSE if refusal.status == 400 else {}
    return JSONResponse(error_body(refusal), refusal.status, headers={"x-should-retry": "false", **headers})


async def _send_answer(
    log: CallLog, request: ApiRequest, attempt: Attempt, scope: Scope, receive: Receive, send: Send
) -> None:
    """Wait for the policy, and send its answer unless the client has disconnected."""
    exchange = log.listen(request.call, attempt)
    answered = asyncio.wrap_future(exchange.answer)
    disconnected = asyncio.ensure_future(receive())
    has_begun = False

    async def stream(text: str, is_last: bool) -> None:
        nonlocal has_begun
        if not has_begun:
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        has_begun = True
        await send({"type": "http.response.body", "body": text.encode(), "more_body": not is_last})

    try:
        while True:
            events: list[asyncio.Future] = [answered, disconnected]
            await asyncio.wait(events, timeout=KEEP_ALIVE_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            if disconnected.done():
                return
            if answered.done():
                break
            # Until the policy has taken the call, it may be refused with a status of its own.
            if request.is_stream and exchange.situation:
                await stream(": keep-alive\n\n", is_last=False)
        log.deliver(exchange)
    finally:
        disconnected.cancel()
        log.leave(exchange)

    answer = answered.result()
    if isinstance(answer, RefusedCall) and has_begun:
        await stream(error_event(answer), is_last=True)
    elif isinstance(answer, RefusedCall):
        await _error_response(answer)(scope, receive, send)
    elif request.is_stream:
        await stream(reply_events(request, answer), is_last=True)
    else:
        await JSONResponse(reply_body(request, answer), headers=_CLOSE)(scope, receive, send)


def _bypass_proxies(host: str, cleanup: ExitStack) -> None:
    """Add `host` to `no_proxy`. Otherwise clients would send even loopback requests, with the key, to a proxy."""
    proxies = urllib.request.getproxies_environment()
    if proxies.keys() & {"http", "all"} and proxies.get("no") != "*":
        for name in ("no_proxy", "NO_PROXY"):
            cleanup.callback(_set_variable, name, os.environ.get(name))
            _set_variable(name, ",".join(filter(None, [proxies.get("no"), host])))


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
