"""The static file mount and the error handlers of the review server and the Space."""

from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles

from ct_phase.errors import UsageError
from ct_phase.utils.json_response import create_uncached_response

STATIC_DIRECTORY = Path(__file__).with_name("static")


def create_static_mount() -> Mount:
    return Mount("/static", StaticFiles(directory=STATIC_DIRECTORY))


async def _handle_error(request: Request, error: Exception) -> Response:
    message = f"The server cannot complete the request: {error.strerror}" if isinstance(error, OSError) else str(error)
    return create_uncached_response({"problem": message}, status_code=400)


ERROR_HANDLERS = {UsageError: _handle_error, OSError: _handle_error}
