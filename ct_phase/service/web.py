"""The service's HTTP API: /predict, /health and /metrics."""

import asyncio
import os
import re
import secrets
import tempfile
from collections.abc import AsyncIterator, Callable
from pathlib import Path

import prometheus_client
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.status import (
    HTTP_200_OK,
    HTTP_400_BAD_REQUEST,
    HTTP_401_UNAUTHORIZED,
    HTTP_408_REQUEST_TIMEOUT,
    HTTP_413_CONTENT_TOO_LARGE,
    HTTP_422_UNPROCESSABLE_CONTENT,
    HTTP_503_SERVICE_UNAVAILABLE,
)

from ct_phase.inference.engine import Engine
from ct_phase.inference.indexing import open_index
from ct_phase.inference.inputs import classify_index
from ct_phase.records.record import ERROR, Record
from ct_phase.service.connections import NETWORK_TIMEOUT_S
from ct_phase.service.settings import Settings
from ct_phase.service.spool import Spool, SpoolFullError
from ct_phase.service.telemetry import HTTP_REQUESTS, describe_error, log_event
from ct_phase.utils.json_response import create_uncached_response
from ct_phase.version import VERSION

MAX_CONCURRENT_UPLOADS = 4

_CHUNK_BYTES = 2**20
_RETRY_HEADERS = {"Retry-After": "10"}
_REQUIRED_SUFFIX = re.compile(r"\.(nrrd|mha)$", re.IGNORECASE)  # all other formats are detected by content


def create_http_app(settings: Settings, spool: Spool, engine: Engine, is_accepting: Callable[[], bool]) -> Starlette:
    """Create the ASGI app. /health responds with 503 while `is_accepting()` is false."""
    upload_slots = asyncio.Semaphore(MAX_CONCURRENT_UPLOADS)
    max_bytes = round(settings.max_upload_mb * 2**20)

    def authorize_request(request: Request) -> None:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        is_valid_token = scheme.lower() == "bearer" and secrets.compare_digest(
            token.encode(), settings.http_token.encode()
        )
        if settings.http_token and not is_valid_token:
            raise HTTPException(
                HTTP_401_UNAUTHORIZED, "Authorization must contain a valid bearer token", {"WWW-Authenticate": "Bearer"}
            )

    async def get_health(request: Request) -> Response:
        status, status_code = ("ok", HTTP_200_OK) if is_accepting() else ("spool full", HTTP_503_SERVICE_UNAVAILABLE)
        return create_uncached_response(
            {"status": status, "version": VERSION, "model": engine.model_info.identity}, status_code
        )

    def get_metrics(request: Request) -> Response:
        authorize_request(request)
        return Response(prometheus_client.generate_latest(), media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def predict_upload(request: Request) -> Response:
        authorize_request(request)
        if upload_slots.locked():
            raise HTTPException(
                HTTP_503_SERVICE_UNAVAILABLE,
                f"the limit of {MAX_CONCURRENT_UPLOADS} concurrent uploads is reached",
                _RETRY_HEADERS,
            )
        try:
            async with upload_slots:
                with tempfile.TemporaryDirectory(dir=spool.scratch_directory) as upload_directory:
                    upload_path = await _receive_upload(
                        request, _iter_limited_body(request, max_bytes, spool), Path(upload_directory)
                    )
                    records = await run_in_threadpool(_classify_upload, upload_path, engine)
        except ClientDisconnect, TimeoutError:
            raise HTTPException(HTTP_408_REQUEST_TIMEOUT, "the upload was interrupted or timed out") from None
        except OSError as error:
            raise HTTPException(HTTP_503_SERVICE_UNAVAILABLE, describe_error(error), _RETRY_HEADERS) from None
        if not records:
            raise HTTPException(HTTP_422_UNPROCESSABLE_CONTENT, "the upload contains no scan")
        is_unreadable = all(record["status"] == ERROR for record in records)
        return _create_response(request, records, HTTP_422_UNPROCESSABLE_CONTENT if is_unreadable else HTTP_200_OK)

    routes = [
        Route("/health", get_health),
        Route("/metrics", get_metrics),
        Route("/predict", predict_upload, methods=["POST"]),
    ]
    # Without a token, restrict the Host header: a page in a local browser could reach the port by DNS rebinding.
    allowed_hosts = ["*"] if settings.http_token else [settings.host, f"[{settings.host}]", "localhost"]
    middleware = [Middleware(TrustedHostMiddleware, allowed_hosts=allowed_hosts)]
    return Starlette(routes=routes, middleware=middleware, exception_handlers={HTTPException: _handle_http_error})


async def _iter_limited_body(request: Request, max_bytes: int, spool: Spool) -> AsyncIterator[bytes]:
    """Yield the chunks of the request body, enforcing `max_bytes` and the free space of `spool`.

    A body whose Content-Length is too large is rejected before it is read.
    """
    received_bytes, declared_bytes = 0, int(request.headers.get("Content-Length", 0))
    chunks = request.stream()
    while True:
        if max(received_bytes, declared_bytes) > max_bytes:
            raise HTTPException(
                HTTP_413_CONTENT_TOO_LARGE, f"the upload exceeds max_upload_mb ({max_bytes / 2**20:g} MB)"
            )
        if not spool.ensure_free_space(max(received_bytes, declared_bytes)):
            raise SpoolFullError
        if not (chunk := await asyncio.wait_for(anext(chunks, b""), NETWORK_TIMEOUT_S)):
            return
        received_bytes += len(chunk)
        yield chunk


async def _receive_upload(request: Request, body: AsyncIterator[bytes], upload_directory: Path) -> Path:
    """Save `body`, or the single file of a multipart form, in `upload_directory`, and return the file's path."""
    if not request.headers.get("Content-Type", "").lower().startswith("multipart/form-data"):
        return await _save_upload(body, upload_directory, file_name=request.query_params.get("name", ""))
    try:
        form = await MultiPartParser(request.headers, body, max_files=1).parse()  # type: ignore[arg-type]
    except MultiPartException as error:
        raise HTTPException(HTTP_400_BAD_REQUEST, error.message) from None
    try:
        file = next((value for value in form.values() if isinstance(value, UploadFile)), None)
        if file is None:
            raise HTTPException(HTTP_400_BAD_REQUEST, "the form contains no file")
        return await _save_upload(_iter_file_chunks(file), upload_directory, file_name=file.filename or "")
    finally:
        await form.close()


async def _iter_file_chunks(file: UploadFile) -> AsyncIterator[bytes]:
    while chunk := await file.read(_CHUNK_BYTES):
        yield chunk


async def _save_upload(chunks: AsyncIterator[bytes], upload_directory: Path, file_name: str) -> Path:
    suffix = _REQUIRED_SUFFIX.search(file_name)
    path = upload_directory / f"upload{suffix[0] if suffix else ''}"
    with path.open("wb") as file:
        async for chunk in chunks:
            file.write(chunk)
    return path


def _classify_upload(upload_path: Path, engine: Engine) -> list[Record]:
    with open_index(engine.pool, upload_path) as index:
        return [
            record.copy_with(source=os.path.relpath(record["source"], upload_path.parent))
            for record in classify_index(engine, index)
        ]


async def _handle_http_error(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    response = _create_response(request, {"problem": error.detail}, error.status_code)
    response.headers.update(error.headers or {})
    return response


def _create_response(request: Request, content: object, status_code: int) -> Response:
    HTTP_REQUESTS.labels(status_code).inc()
    log_event("answered", status=status_code, address=request.client.host if request.client else None)
    return create_uncached_response(content, status_code)
