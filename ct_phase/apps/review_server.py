"""`ct-phase review`: serves the review page on the loopback interface."""

import gc
import logging
import secrets
import socket
import webbrowser
from contextlib import closing, suppress
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Mount, Route

from ct_phase.apps.review import ReviewSession, RowFilter
from ct_phase.apps.volumes import render_scan_images
from ct_phase.apps.web import ERROR_HANDLERS, STATIC_DIRECTORY, create_static_mount
from ct_phase.errors import UsageError, convert_error_to_finding
from ct_phase.inference.locating import ScanLocator
from ct_phase.utils.json_response import create_uncached_response
from ct_phase.workers.local import LocalPool

LOOPBACK_ADDRESS = "127.0.0.1"
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
}

logger = logging.getLogger(__name__)


def serve_review(results_path: Path, corrections_path: Path, port: int | None, open_browser: bool) -> None:
    """Serve the review page until interrupted. If `port` is None, a free port is used."""
    try:
        listener = socket.create_server((LOOPBACK_ADDRESS, port or 0))
    except OSError, OverflowError:
        raise UsageError(f"--port {port} cannot be used; omit --port to use a free port") from None
    secret = secrets.token_urlsafe(16)  # unknown to other local users and to other pages in the browser
    url = f"http://{LOOPBACK_ADDRESS}:{listener.getsockname()[1]}/{secret}/"
    with listener, closing(LocalPool()) as pool, suppress(KeyboardInterrupt):
        locator = ScanLocator(pool)  # its workers start while the results are read
        session = _load_session(results_path, corrections_path)
        print(url, flush=True)
        logger.info("Open that address. Each decision is saved to %s at once; stop with Ctrl-C.", corrections_path)
        if open_browser:
            webbrowser.open(url)
        config = uvicorn.Config(_create_app(session, locator, secret), log_level="warning", timeout_graceful_shutdown=1)
        uvicorn.Server(config).run([listener])


def _load_session(results_path: Path, corrections_path: Path) -> ReviewSession:
    """Load the session with garbage collection disabled.

    The records live until exit, and the collector would spend a third of the load time traversing them.
    """
    gc.disable()
    try:
        return ReviewSession(results_path, corrections_path)
    finally:
        gc.freeze()
        gc.enable()


def _create_app(session: ReviewSession, locator: ScanLocator, secret: str) -> Starlette:
    # Async handlers run serially on the event loop, so `session` needs no lock. Only `get_images` runs in threads.
    async def get_page(request: Request) -> Response:
        return FileResponse(STATIC_DIRECTORY / "review.html", headers=_PAGE_HEADERS)

    async def get_counts(request: Request) -> Response:
        return create_uncached_response(session.get_summary_counts())

    async def list_rows(request: Request) -> Response:
        query = request.query_params
        return create_uncached_response(
            session.list_rows(RowFilter(query["shown"]), query["words"], int(query["after"]))
        )

    async def get_study(request: Request) -> Response:
        return create_uncached_response(session.describe_study(request.path_params["id"]))

    async def put_correction(request: Request) -> Response:
        session.set_correction(request.path_params["id"], (await request.json())["decision"])
        return create_uncached_response(session.get_progress())

    def get_images(request: Request) -> Response:
        try:
            return create_uncached_response(
                locator.apply_to_scan(render_scan_images, session.get_record(request.path_params["id"]))
            )
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(f"the volume cannot be displayed: {convert_error_to_finding(error).text}") from None

    routes = [
        Route("/", get_page),
        Route("/counts", get_counts),
        Route("/rows", list_rows),
        Route("/studies/{id}", get_study),
        Route("/pictures/{id}", get_images),
        Route("/decisions/{id}", put_correction, methods=["PUT"]),
        create_static_mount(),
    ]
    trusted_hosts = Middleware(TrustedHostMiddleware, allowed_hosts=[LOOPBACK_ADDRESS, "localhost"])
    return Starlette(
        routes=[Mount(f"/{secret}", routes=routes)], middleware=[trusted_hosts], exception_handlers=ERROR_HANDLERS
    )
