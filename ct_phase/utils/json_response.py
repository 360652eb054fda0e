"""The JSON responses of the apps and of the service."""

import json

from starlette.responses import JSONResponse, Response


def create_uncached_response(content: object, status_code: int = 200) -> Response:
    """Return `content` as JSON that no cache may store. It is ASCII, since a file name need not be valid Unicode."""
    return Response(json.dumps(content), status_code, {"Cache-Control": "no-store"}, media_type=JSONResponse.media_type)
