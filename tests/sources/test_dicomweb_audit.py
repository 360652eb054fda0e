"""An audit is either complete or reported as incomplete, and a rerun removes only the rows of deleted series."""

import random
import zlib

import imagecodecs
import pytest
from builders import build_dicom_series, write_datasets
from dicomweb_server import DicomWebHandler, start_dicomweb
from peers import Orthanc, create_private_ca

from ct_phase import read_results
from ct_phase.batch.runs import update_results
from ct_phase.formats.dicom.generated_uids import generate_uid

PHASES = ["non-contrast", "arterial", "venous", "delayed"]
MORE_RESULTS_HEADERS = [("Warning", '299 pacs: "There are 2 additional results that can be requested"')]


def build_archive(study_names="aabb"):
    return [
        dataset
        for index, (phase, study) in enumerate(zip(PHASES, study_names, strict=True))
        for dataset in build_dicom_series(phase, index + 1, study, StudyDate=f"20240{ord(study) - 96}15")
    ]


def create_handler(*bases, **methods):
    class Handler(*bases, DicomWebHandler):
        def __init__(self, *arguments):
            for name, method in methods.items():  # each override receives the conformant method after `self`
                setattr(
                    self,
                    name,
                    lambda *args, _name=name, _method=method: _method(
                        self, getattr(super(Handler, self), _name), *args
                    ),
                )
            super().__init__(*arguments)

    return Handler


def remove_pixel_format(self, send, datasets):
    self.send_json(
        [
            {tag: element for tag, element in self.encode_metadata(d).items() if not tag.startswith("0028")}
            for d in datasets
        ]
    )


def reject_resources(*resources):
    return lambda self, send, resource, matches: (
        self.send_body(404) if resource in resources else send(resource, matches)
    )


def shuffle_pages(self, send, resource, matches):
    self.query["limit"] = 2
    send(
        resource, random.Random(self.query["offset"]).sample(matches, len(matches)) if "series" in resource else matches
    )


RECOVERABLE_FAULTS = {
    "conformant": {},
    "pages of 3, with a warning": {
        "send_search": lambda self, send, resource, matches: (
            self.query.update(limit=3)
            or send(resource, matches, MORE_RESULTS_HEADERS if int(self.query["offset"]) + 3 < len(matches) else ())
        )
    },
    "a harmless warning": {
        "send_search": lambda self, send, *args: send(
            *args, [("Warning", "299 pacs: The fuzzymatching parameter is not supported")]
        )
    },
    "no search for series": {"send_search": reject_resources("series", "instances")},
    "only a search for series": {"send_search": reject_resources("studies", "instances", "studies/series")},
    "a silent cap of 3": {"send_search": lambda self, send, resource, matches: send(resource, matches[:3])},
    "offset ignored, 3 at most": {"send_search": lambda self, send, resource, matches: self.send_json(matches[:3])},
    "an unstable order": {"send_search": shuffle_pages},
    "no series metadata": {"send_series_metadata": lambda self, send, datasets: send([])},
    "series metadata fails": {"send_series_metadata": lambda self, send, datasets: self.send_body(501)},
    "metadata of some instances": {"send_series_metadata": lambda self, send, datasets: send(datasets[:6])},
    "metadata of some attributes": {"send_series_metadata": remove_pixel_format},
}


@pytest.mark.parametrize("methods", RECOVERABLE_FAULTS.values(), ids=RECOVERABLE_FAULTS)
def test_audit_is_complete_despite_recoverable_server_faults(get_records, methods):
    with start_dicomweb(build_archive(), create_handler(**methods)) as server:
        records = get_records(server.url)
    assert sorted((r["series_number"], r["label"], r["n_slices"], r["status"]) for r in records) == [
        (index + 1, phase, 11, "ok") for index, phase in enumerate(PHASES)
    ]


def send_empty_response(self, send, *arguments):
    self.send_json([])


UNRECOVERABLE_FAULTS = {
    "a warning of more results": {
        "send_search": lambda self, send, resource, matches: send(
            resource, matches[:2], MORE_RESULTS_HEADERS * (len(matches) > 2)
        )
    },
    "offset ignored": {"send_search": lambda self, send, resource, matches: self.send_json(matches[:2])},
    "a silent cap": {"send_search": lambda self, send, resource, matches: send(resource, matches[:2])},
    "a failing second page": {
        "send_search": lambda self, send, resource, matches: (
            self.send_body(400) if int(self.query["offset"]) else send(resource, matches[:2])
        )
    },
    "no metadata": {"send_series_metadata": send_empty_response, "send_instance_metadata": send_empty_response},
    "metadata of some instances": {
        "send_series_metadata": lambda self, send, datasets: send(datasets[:6]),
        "send_search": reject_resources("studies/series/instances"),
    },
    "no counts and no metadata": {
        "send_series_metadata": send_empty_response,
        "find_matches": lambda self, find, level, datasets: [
            {tag: element for tag, element in match.items() if tag != "00201209"}
            for match in find(level, datasets)
            if level != "instances"
        ],
    },
}


@pytest.mark.parametrize("methods", UNRECOVERABLE_FAULTS.values(), ids=UNRECOVERABLE_FAULTS)
def test_incomplete_audit_fails_and_rerun_preserves_rows(engine, tmp_path, monkeypatch, methods):
    with start_dicomweb(build_archive("abcd")) as server:
        update_results(engine, server.url, output := tmp_path / "audit.csv")
        complete_records = read_results(output)
        server.RequestHandlerClass = create_handler(**methods)
        monkeypatch.setattr("ct_phase.sources.index.VERSION", "an upgrade, after which every series is read again")
        assert update_results(engine, server.url, tmp_path / "new.csv").failed
        assert update_results(engine, server.url, output).failed
        assert {(r["id"], r["label"]) for r in read_results(output)} >= {
            (r["id"], r["label"]) for r in complete_records
        }


def test_row_is_removed_only_if_server_reports_series_deleted(engine, tmp_path):
    hidden_series_numbers = set()
    handler = create_handler(
        find_matches=lambda self, find, level, datasets: find(
            level, [d for d in datasets if d.SeriesNumber not in hidden_series_numbers]
        )
    )
    with start_dicomweb(build_archive(), handler) as server:
        output = tmp_path / "audit.csv"
        assert not update_results(engine, server.url, output).failed
        hidden_series_numbers.add(1)
        server.datasets = [dataset for dataset in server.datasets if dataset.SeriesNumber != 2]
        summary = update_results(engine, server.url, output)
    assert summary.failed and "did not list the series of 1 previous row(s)" in str(summary)
    assert sorted(record["series_number"] for record in read_results(output)) == [1, 3, 4]


@pytest.mark.parametrize(("study_names", "is_complete"), [("aabb", True), ("abcd", False), ("aaaa", False)])
def test_orthanc_result_limit_is_detected(get_records, tmp_path, study_names, is_complete):
    with Orthanc(tmp_path / "orthanc", LimitFindResults=2) as orthanc:  # Orthanc returns LimitFindResults + 1 matches
        orthanc.start().upload_directory(
            write_datasets(build_archive(study_names), tmp_path / "in", enforce_file_format=True)
        )
        codes = [code for record in get_records(orthanc.dicomweb) for code in record["codes"] or ["ok"]]
    assert sorted(codes) == (["ok"] * 4 if is_complete else ["incomplete_listing", "ok", "ok", "ok"])


def test_generated_copies_are_excluded(get_records):
    with start_dicomweb(
        build_dicom_series() + build_dicom_series(number=2, SeriesInstanceUID=generate_uid("a copy"))
    ) as server:
        assert [record["series_number"] for record in get_records(server.url)] == [1]


def encode_padded_jpeg_ls(dataset):
    return bytes(imagecodecs.jpegls_encode(dataset.pixel_array)).ljust(len(dataset.PixelData), b"\0")


FRAME_ENCODINGS = {
    "application/octet-stream; transfer-syntax=1.2.840.10008.1.2.2": lambda d: d.pixel_array.byteswap().tobytes(),
    "application/x-deflate; transfer-syntax=1.2.840.10008.1.2.8.1": lambda d: zlib.compress(d.PixelData, wbits=-15),
    "application/octet-stream; transfer-syntax=1.2.840.10008.1.2.4.80": encode_padded_jpeg_ls,
    "image/jls": encode_padded_jpeg_ls,
    "video/mp4; transfer-syntax=1.2.840.10008.1.2.4.102": lambda d: d.PixelData[::-1],
}


@pytest.mark.parametrize(("content_type", "encode"), FRAME_ENCODINGS.items(), ids=FRAME_ENCODINGS)
def test_frame_is_decoded_with_declared_transfer_syntax(get_records, content_type, encode):
    def send_frame(self, send, dataset):
        return self.send_parts(content_type, encode(dataset)) if self.headers["Accept"].endswith("*") else send(dataset)

    with start_dicomweb(build_dicom_series(), create_handler(send_frame=send_frame)) as server:
        assert [record["scores"] for record in get_records(server.url)] == [
            get_records(build_dicom_series())[0]["scores"]
        ]


def test_identical_frames_set_review_status(get_records):
    handler = create_handler(send_frame=lambda self, send, dataset: send(self.server.datasets[5]))
    with start_dicomweb(build_dicom_series(), handler) as server:
        (record,) = get_records(server.url)
    assert record["status"] == "review" and "identical_slices" in record["codes"]


def test_study_date_filters_audit_and_retains_other_rows(cli, stub_model, tmp_path):
    with start_dicomweb(build_archive("abcd")) as server:
        for dates, expected in {"20240215": [2], "2024-03-01-2024-03-31": [2, 3], "20240301-": [2, 3, 4]}.items():
            assert (
                cli(
                    "predict", server.url, "--study-date", dates, "--model", stub_model, "--output", tmp_path / "a.csv"
                )[0]
                == 0
            )
            assert sorted(record["series_number"] for record in read_results(tmp_path / "a.csv")) == expected
        for path, dates in ((server.url, "20240230"), (server.url, "20240301-20240101"), (tmp_path, "20240101")):
            status, _, message = cli("predict", path, "--study-date", dates, "--model", stub_model)
            assert status == 2 and "--study-date" in message


def test_private_ca_without_extensions_is_trusted_via_ca_bundle(cli, stub_model, tmp_path, monkeypatch):
    authority, *certificate_and_key = create_private_ca(tmp_path)
    with start_dicomweb(build_dicom_series(), certificate_and_key=certificate_and_key) as server:
        status, table, _ = cli("predict", server.url, "--model", stub_model)
        assert status == 1 and "not trusted (unable to get local issuer certificate)" in table
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(authority))
        assert cli("predict", server.url, "--model", stub_model)[0] == 0
