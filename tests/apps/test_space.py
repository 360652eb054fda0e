"""Tests the Space in Chromium."""

import csv
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import SimpleITK
from builders import (
    ROOT,
    build_dicom_series,
    build_nifti,
    build_volume,
    find_free_port,
    wait_for_server,
    wait_until,
    write_datasets,
)
from playwright.sync_api import expect

from ct_phase.apps.uploads import create_upload_directory
from ct_phase.phases import PHASES


@pytest.fixture(scope="module")
def app(browser, tmp_path_factory):
    port = find_free_port()
    temp_directory = tmp_path_factory.mktemp("server")
    command = [sys.executable, ROOT / "spaces_app/app.py", "--port", str(port)]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(temp_directory)}, cwd=temp_directory) as server:
        try:
            wait_for_server(server, port)
            server.url, server.port, server.temp_directory = f"http://127.0.0.1:{port}", port, temp_directory
            yield server
        finally:
            server.kill()


@pytest.fixture
def page(open_page, app):
    page = open_page(app.url)
    expect(page.get_by_text("Do not upload identifiable scans")).to_be_visible()
    return page


def upload_files(page, files, picker_id="files"):
    page.locator(f"#{picker_id} input[type=file]").set_input_files(files)


def show_example(page):
    page.get_by_role("button", name="Try a synthetic study").click()
    expect(page.locator(".volume h3")).to_have_text(
        [f"{card_number}. {phase}" for card_number, phase in enumerate(PHASES, 1)]
    )


def start_partial_upload(app):
    """Send the first half of a file, and return the open connection."""
    body = json.dumps([["half/a.dcm", 200_000]]).encode() + b"\n" + bytes(100_000)
    connection = socket.create_connection(("127.0.0.1", app.port))
    connection.sendall(b"POST /ct-phase/classify HTTP/1.1\r\nHost: a\r\nContent-Length: 300000\r\n\r\n" + body)
    wait_until(lambda: list(app.temp_directory.rglob("a.dcm")))
    return connection


def test_example_shows_evidence_and_is_navigable_offline(page):
    show_example(page)
    expect(page.locator(".evidence").nth(1)).to_contain_text("arterial. Aorta ")
    expect(page.locator(".overlay").first).to_be_visible()
    page.context.set_offline(True)
    page.get_by_role("slider").fill("0")
    page.locator(".picture").first.hover()
    page.mouse.wheel(0, 100)
    for card_index in (1, 2, 1, 2):
        page.locator(".volume h3").nth(card_index).click()
    expect(page.locator(".volume[aria-current=true] h3")).to_have_text("3. venous")
    expect(page.locator("figcaption")).to_contain_text(["z = -7.5 mm"] * 4)
    expect(page.get_by_role("slider")).to_have_value("-7.5")
    page.get_by_label("Overlay").select_option("heat")
    expect(page.locator(".volume[aria-current=true] .overlay")).to_be_visible()
    with page.expect_download() as download:
        page.get_by_role("link", name="CSV").click()
    assert [row["label"] for row in csv.DictReader(Path(download.value.path()).read_text().splitlines())] == list(
        PHASES
    )


def test_layout_fits_mobile_viewport(open_page, app):
    show_example(page := open_page(app.url, width=380))
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
    assert page.locator(".organs").first.bounding_box()["width"] > 250


def test_zip_upload_shows_header_mismatch_and_reasons_without_markup_or_identifiers(page, app, open_page, tmp_path):
    description = "arterial <img src=x onerror=alert(1)>"
    write_datasets(
        build_dicom_series("venous", size=192, SeriesDescription=description, PatientName="SECRET", PatientID="SECRET"),
        tmp_path / "in/a",
    )
    write_datasets(build_dicom_series(number=2, Modality="MR"), tmp_path / "in/b")
    with page.expect_response("**/classify") as response:
        upload_files(page, shutil.make_archive(tmp_path / "study", "zip", tmp_path / "in"))
    for text in ("study.zip", description, "The header says arterial", "An MR image"):
        expect(page.locator("#results")).to_contain_text(text)
    assert page.locator("img[src=x]").count() == 0 and "SECRET" not in response.value.text()
    assert not list(app.temp_directory.rglob("*.zip"))
    expect((other_page := open_page(app.url)).get_by_text("Try a synthetic study")).to_be_visible()
    assert other_page.locator(".volume").count() == 0


def test_directory_upload_preserves_subdirectories(page, tmp_path):
    for phase in ("arterial", "venous"):
        (phase_directory := tmp_path / "export" / phase).mkdir(parents=True)
        build_nifti(build_volume(phase).repeat(10, axis=0), spacing=(2, 4, 4)).to_filename(tmp_path / "ct.nii")
        SimpleITK.WriteImage(SimpleITK.ReadImage(tmp_path / "ct.nii"), phase_directory / "ct.mhd")
    upload_files(page, tmp_path / "export", "folder")
    expect(page.locator(".volume header")).to_contain_text(["arterial/ct.mhd", "venous/ct.mhd"])
    expect(page.locator(".volume h3")).to_contain_text(["1. arterial", "2. venous"])
    expect(page.locator("figcaption").first).to_contain_text("of its 110 slices")


def test_studies_have_independent_scroll_positions(page, tmp_path):
    write_datasets(build_dicom_series(study="one"), tmp_path / "both/1")
    write_datasets(
        build_dicom_series(study="two", ImagePositionPatient=lambda index: [0, 0, 900 + 20 * index]),
        tmp_path / "both/2",
    )
    upload_files(page, tmp_path / "both", "folder")
    expect(page.locator("figcaption")).to_contain_text(["Instance"] * 2)


def test_upload_shows_progress_and_is_superseded_by_next_upload(page, study):
    upload_files(page, study, "folder")
    expect(page.get_by_role("progressbar")).to_be_visible()
    upload_files(page, study / "series-2", "folder")
    expect(page.locator(".volume h3")).to_have_text(["1. arterial"])
    expect(page.locator("#results h2")).to_have_text("series-2")


def test_concurrent_uploads_of_same_file_succeed(page, open_page, app, tmp_path):
    build_nifti(build_volume("non-contrast")).to_filename(tmp_path / "a.nii.gz")
    pages = (page, open_page(app.url))
    expect(pages[1].get_by_text("Upload files")).to_be_visible()
    for client_page in pages:
        upload_files(client_page, tmp_path / "a.nii.gz")
    for client_page in pages:
        expect(client_page.locator(".volume h3")).to_contain_text(["1. non-contrast"])


def test_invalid_upload_shows_error_and_clears_previous_results(page, tmp_path):
    show_example(page)
    (tmp_path / "notes.txt").write_text("hello")
    upload_files(page, tmp_path / "notes.txt")
    expect(page.locator("#results")).to_contain_text("No CT was found")
    assert page.locator(".volume").count() == page.get_by_role("link", name="CSV").count() == 0
    for series_number in range(25):
        write_datasets(build_dicom_series(number=series_number)[:1], tmp_path / f"many/{series_number}")
    upload_files(page, shutil.make_archive(tmp_path / "many", "zip", tmp_path / "many"))
    expect(page.locator("#results")).to_contain_text("more than 24 series")


def test_partial_upload_does_not_block_other_clients_and_is_deleted_on_disconnect(page, app):
    with start_partial_upload(app):
        show_example(page)
    wait_until(lambda: not list(app.temp_directory.rglob("a.dcm")))


def test_create_upload_directory_deletes_stale_but_not_active_directories(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    code = (
        "from ct_phase.apps.uploads import create_upload_directory; import os\n"
        "with create_upload_directory(): os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"TMPDIR": str(tmp_path)}, check=True)
    (stale_directory,) = tmp_path.iterdir()
    with create_upload_directory() as active_directory, create_upload_directory():
        assert (stale_directory.exists(), active_directory.exists()) == (False, True)


@pytest.mark.parametrize("manifest", [[["../a.dcm", 1]], [["/a.dcm", 1]], [["a.dcm", 2**31]], [["a.dcm", 9]], "a"])
def test_invalid_upload_manifest_is_rejected(page, app, manifest):
    assert page.request.post(f"{app.url}/ct-phase/classify", data=json.dumps(manifest) + "\nx").status == 400
    assert not list(app.temp_directory.rglob("a.dcm"))


def test_server_binds_to_loopback_and_blocks_gradio_file_routes(page, app):
    assert {
        connection.laddr.ip for connection in psutil.Process(app.pid).net_connections() if connection.status == "LISTEN"
    } == {"127.0.0.1"}
    file = {"name": "a.dcm", "mimeType": "application/dicom", "buffer": b"private"}
    assert page.request.post(f"{app.url}/gradio_api/upload", multipart={"files": file}).status == 403
    assert page.request.get(f"{app.url}/gradio_api/file={app.temp_directory}/a.dcm").status == 403
