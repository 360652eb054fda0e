"""The ct-phase Space. Run it locally with `python spaces_app/app.py [--model ID]`."""

import argparse
import os

from ct_phase.errors import require_extra

os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"  # read when gradio is imported
require_extra("app")

import gradio as gr
from starlette.middleware import Middleware
from starlette.responses import Response
from starlette.routing import Mount, Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send
from transformers import pipeline

from ct_phase.apps.space import create_space_api
from ct_phase.apps.uploads import MAX_FILES, MAX_UPLOAD_MB, create_upload_directory

INTRODUCTION = """
# ct-phase
Reads the contrast phase of each volume in a CT study from its pixels, not its header. It is not a medical device.

**Do not upload identifiable scans to a public Space.**
Uploads are deleted as soon as they are read, and only you see the results.
"""


def build_page() -> gr.Blocks:
    with gr.Blocks(title="ct-phase", analytics_enabled=False) as page:
        gr.Markdown(INTRODUCTION)
        gr.HTML(f'<ct-space max-files="{MAX_FILES}" max-mb="{MAX_UPLOAD_MB}"></ct-space>', padding=False)
    return page


def _mount_api(gradio_app: ASGIApp, api_app: ASGIApp) -> ASGIApp:
    """Return an app that serves `api_app` at /ct-phase, and passes other requests to `gradio_app`.

    Gradio's upload and file routes are blocked: its uploads lose their directory structure, remain on disk, and are
    served to anyone who knows the path.
    """
    blocked_routes = [
        Route(f"/gradio_api/{endpoint}{{rest:path}}", Response(status_code=403)) for endpoint in ("file", "upload")
    ]
    router = Router([Mount("/ct-phase", api_app), *blocked_routes], redirect_slashes=False, default=gradio_app)

    async def dispatch_request(scope: Scope, receive: Receive, send: Send) -> None:
        await (router if scope["type"] == "http" else gradio_app)(scope, receive, send)

    return dispatch_request


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a directory or a Hub id; default: the bundled model")
    parser.add_argument("--port", type=int)
    options = parser.parse_args()
    phase_pipeline = pipeline("ct-phase", model=options.model)
    with create_upload_directory() as upload_root:
        build_page().launch(
            server_name="0.0.0.0" if "SPACE_ID" in os.environ else "127.0.0.1",
            server_port=options.port,
            app_kwargs={
                "middleware": [
                    Middleware(_mount_api, api_app=create_space_api(phase_pipeline.get_engine(), upload_root))
                ]
            },
            theme=gr.themes.Default(primary_hue="sky", font=["system-ui", "sans-serif"], font_mono=["monospace"]),
            head='<script type="module" src="ct-phase/static/space.js"></script>',
            css=".gradio-container { max-width: 1340px !important; width: 100%; margin: auto }",
            footer_links=[],
            ssr_mode=False,
        )


if __name__ == "__main__":
    main()
