"""Tests `ct-phase review` in Chromium."""

import csv
import subprocess
import urllib.error
import urllib.request
from contextlib import contextmanager

import psutil
import pytest
from builders import COMMAND, build_dicom_series, write_datasets
from playwright.sync_api import expect

from ct_phase import predict_to_file

MARKUP = "arterial <img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def results_path(stub_model, tmp_path_factory):
    """Return a result file whose queue has a header mismatch, two phases out of order, and a `review` status."""
    export_directory = tmp_path_factory.mktemp("export")
    write_datasets(
        build_dicom_series("venous", 1, "a", SeriesDescription=MARKUP, PatientID="SECRET"), export_directory / "a/1"
    )
    write_datasets(build_dicom_series("delayed", 2, "a", PatientID="SECRET")[:6], export_directory / "a/2")
    write_datasets(build_dicom_series("arterial", 1, "b", AcquisitionTime="100100"), export_directory / "b/1")
    write_datasets(build_dicom_series("venous", 2, "b", AcquisitionTime="100020"), export_directory / "b/2")
    write_datasets(build_dicom_series("venous", 1, "c", PixelSpacing=None), export_directory / "c/1")
    write_datasets(build_dicom_series("venous", 1, "d", PatientID="P-17"), export_directory / "d/1")
    write_datasets(build_dicom_series("venous", 2, "d", PatientID="P-17", Modality="MR"), export_directory / "d/2")
    predict_to_file(export_directory, path := export_directory.with_suffix(".csv"), model=stub_model, tags="PatientID")
    return path


@contextmanager
def run_review_server(results_path, corrections_path):
    command = [*COMMAND, "review", results_path, "--corrections", corrections_path, "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            server.url = server.stdout.readline().strip()
            yield server
        finally:
            server.kill()


@pytest.fixture
def corrections_path(tmp_path):
    return tmp_path / "corrections.csv"


@pytest.fixture
def page(open_page, results_path, corrections_path):
    with run_review_server(results_path, corrections_path) as server:
        page = open_page(server.url)
        expect(page.locator(".picture img").first).to_be_visible()
        yield page


def read_corrections(path):
    return [(row["source"][-3:], row["phase"]) for row in csv.DictReader(path.read_text().splitlines())]


def press_key(page, key, expected_progress):
    page.keyboard.press(key)
    expect(page.locator("#progress")).to_contain_text(expected_progress)
    expect(page.locator("main")).to_have_attribute("aria-busy", "false")


def test_queue_lists_review_reasons_with_escaped_markup(page):
    expect(page.locator("#counts")).to_contain_text("1 skipped")
    queue = page.locator("#rows")
    for reason in (MARKUP, "the header says arterial", "contradicts the order", "PixelSpacing is missing"):
        expect(queue).to_contain_text(reason)
    assert queue.locator("img").count() == 0 and "SECRET" not in page.locator("body").inner_text()


def test_filter_matches_labels_and_tags_case_insensitively(page):
    page.get_by_label("Show").select_option("all")
    page.get_by_label("Filter").fill("p-17 VENOUS")
    expect(page.locator("#rows li")).to_have_count(1)
    expect(page.locator(".volume h3")).to_have_text(["1. venous", "2. no phase"])


def test_volumes_scroll_in_sync_by_position_while_offline(page):
    captions = page.locator("figcaption")
    expect(page.locator(".picture img")).to_have_count(2)
    page.context.set_offline(True)
    page.locator(".picture").first.hover()
    page.mouse.wheel(0, 100)
    expect(captions).to_contain_text(["z = -40.0 mm"] * 2)
    for _ in range(4):
        page.keyboard.press("ArrowUp")
    expect(captions).to_contain_text(["z = 40.0 mm", "It does not reach this level"])


def test_keyboard_shortcuts_save_and_undo_corrections(page, corrections_path):
    press_key(page, "a", expected_progress="1 decided")
    assert read_corrections(corrections_path) == [("a/1", "venous")]
    press_key(page, "x", expected_progress="2 decided")
    assert read_corrections(corrections_path)[1][1] == "exclude"
    press_key(page, "z", expected_progress="1 decided")
    press_key(page, "z", expected_progress="0 decided")
    press_key(page, "2", expected_progress="1 decided")
    assert read_corrections(corrections_path) == [("a/1", "arterial")]


def test_corrections_persist_after_kill_and_preserve_user_columns(open_page, results_path, corrections_path):
    corrections_path.write_text("Note;ID;Phase\nask Zoë;gone;delayed\n", encoding="cp1252")
    with run_review_server(results_path, corrections_path) as server:
        page = open_page(server.url)
        expect(page.locator(".picture img").first).to_be_visible()
        press_key(page, "x", expected_progress="1 decided")
    page.keyboard.press("a")
    expect(page.locator("#message")).to_contain_text("has stopped")
    assert '"ask Zoë","gone","delayed"' in corrections_path.read_text()
    with run_review_server(results_path, corrections_path) as server:
        page = open_page(server.url)
        expect(page.locator("#progress")).to_contain_text("1 decided")
        expect(page.locator("#rows")).not_to_contain_text(MARKUP)


def test_truncated_image_response_shows_error_and_is_not_cached(page):
    page.route("**/pictures/*", lambda route: route.fulfill(status=200, body='{"slices": [{"z": 1'))
    page.reload()
    expect(page.locator(".picture").first).to_contain_text("The server failed")
    page.unroute("**/pictures/*")
    page.locator("#rows li").first.click()
    expect(page.locator(".picture img").first).to_be_visible()


def test_server_binds_to_loopback_and_requires_secret_path_and_trusted_host(results_path, corrections_path):
    with run_review_server(results_path, corrections_path) as server:
        listening_addresses = [
            connection.laddr.ip
            for connection in psutil.Process(server.pid).net_connections()
            if connection.status == "LISTEN"
        ]
        assert listening_addresses == ["127.0.0.1"] and urllib.request.urlopen(f"{server.url}counts").status == 200
        without_secret = urllib.request.Request(server.url.rsplit("/", 2)[0] + "/counts")
        with_untrusted_host = urllib.request.Request(f"{server.url}counts", headers={"Host": "example.org"})
        for request in (without_secret, with_untrusted_host):
            with pytest.raises(urllib.error.HTTPError):
                urllib.request.urlopen(request)


def test_result_file_is_rejected_as_corrections_file(cli, results_path):
    original_content = results_path.read_bytes()
    assert (
        cli("review", results_path, "--corrections", results_path)[0] == 2
        and results_path.read_bytes() == original_content
    )
