"""The Space's API. It stores nothing: each upload is deleted before the response is sent."""

import asyncio
import os
import tempfile
from collections import defaultdict
from itertools import islice
from pathlib import Path

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from ct_phase.apps.uploads import MAX_FILES, store_uploaded_files
from ct_phase.apps.volumes import Json, describe_volume, render_preview_images
from ct_phase.apps.web import ERROR_HANDLERS, create_static_mount
from ct_phase.errors import UsageError
from ct_phase.explain.explanations import iter_explanations
from ct_phase.filesystem.files import File
from ct_phase.filesystem.walking import walk_files
from ct_phase.inference.engine import Engine
from ct_phase.inference.indexing import open_index
from ct_phase.records.ordering import get_patient_study_key
from ct_phase.results.serializers import create_serializer
from ct_phase.synthetic.demo_study import write_demo_study
from ct_phase.utils.json_response import create_uncached_response

MAX_UNPACKED_MB, MAX_VOLUMES = 3000, 24
UPLOAD_TIMEOUT_MINUTES, MAX_CONCURRENT_UPLOADS = 15, 8


def create_space_api(engine: Engine, upload_root: Path) -> Starlette:
    """Create the ASGI app for /example, /classify and /static. Uploads are stored temporarily in `upload_root`."""
    with tempfile.TemporaryDirectory() as directory:  # this also starts the workers before the first request
        write_demo_study(Path(directory))
        example = classify_directory(directory, engine)
    upload_slots, engine_lock = asyncio.Semaphore(MAX_CONCURRENT_UPLOADS), asyncio.Lock()

    async def get_example(request: Request) -> Response:
        return create_uncached_response(example)

    async def classify_upload(request: Request) -> Response:
        if upload_slots.locked():
            raise UsageError("The server is busy with other uploads. Try again in a minute.")
        try:
            async with upload_slots:
                with tempfile.TemporaryDirectory(dir=upload_root) as directory:
                    await asyncio.wait_for(
                        store_uploaded_files(request.stream(), Path(directory)), 60 * UPLOAD_TIMEOUT_MINUTES
                    )
                    async with engine_lock:
                        if await request.is_disconnected():
                            raise ClientDisconnect
                        return create_uncached_response(await run_in_threadpool(classify_directory, directory, engine))
        except ClientDisconnect, TimeoutError:
            raise UsageError(f"The upload was cut off, or took more than {UPLOAD_TIMEOUT_MINUTES} minutes.") from None

    routes = [
        Route("/example", get_example),
        Route("/classify", classify_upload, methods=["POST"]),
        create_static_mount(),
    ]
    return Starlette(routes=routes, exception_handlers=ERROR_HANDLERS)


def classify_directory(directory: str, engine: Engine) -> Json:
    """Classify the scans in `directory`, and return the response body.

    `studies` lists the viewer's volumes by study, and `downloads` has the records as CSV and JSON Lines text. Raises
    UsageError if the directory exceeds a limit or contains no scan.
    """
    files = [file for file in islice(walk_files([directory]), MAX_FILES + 1) if isinstance(file, File)]
    if len(files) > MAX_FILES or sum(file.size for file in files) > MAX_UNPACKED_MB * 2**20:
        raise UsageError(f"That is too much: unpacked, the limit is {MAX_FILES:,} files and {MAX_UNPACKED_MB:,} MB.")
    records, studies = [], defaultdict(list)
    with open_index(engine.pool, directory, engine.shows_progress) as index:
        if len(index) > MAX_VOLUMES:
            raise UsageError(f"That is more than {MAX_VOLUMES} series. Upload one study, or use `ct-phase predict`.")
        for record, preview in iter_explanations(engine, index):
            record["source"] = os.path.relpath(record["source"], directory)
            records.append(record)
            studies[get_patient_study_key(record)].append(volume := describe_volume(record))
            if preview and len(records) <= MAX_VOLUMES:
                volume["pictures"] = render_preview_images(preview, record["n_slices"] or 0, record["saliency"])
    if not records:
        raise UsageError("No CT was found in the upload. It takes DICOM files, a zip of them, or a NIfTI.")
    serializers = {name: create_serializer(name, engine.model_info.labels) for name in ("csv", "jsonl")}
    downloads = {
        name: serializer.header + "".join(map(serializer.serialize_row, records))
        for name, serializer in serializers.items()
    }
    return {"studies": list(studies.values()), "downloads": downloads}
