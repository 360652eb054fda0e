"""Deliveries do not depend on the arrival order or timing of instances, and deletions are logged."""

import csv
import io
import random
import time

import numpy as np
import pydicom
import pytest
from builders import build_dicom_series, find_only_scan, set_tags, wait_until
from pydicom import uid
from pynetdicom import AE
from scipy import ndimage

from ct_phase import read_results
from ct_phase.synthetic.demo_study import create_dicom_datasets, write_series
from ct_phase.synthetic.phantom import FIELD_OF_VIEW_MM

RETENTION_CONFIG = "keep_decided_s = 3600\n"


def get_uids(datasets):
    return {dataset.SOPInstanceUID for dataset in datasets}


@pytest.fixture
def send_datasets(tmp_path_factory):
    def write_and_send(service, datasets, **options):
        write_series(datasets, directory := tmp_path_factory.mktemp("batch"))
        return service.send(directory, **options)

    return write_and_send


def read_longest_venous_series(real_data):
    """Return the longest real venous scan as DICOM datasets, ordered from superior to inferior."""
    rows = csv.DictReader((real_data / "labels.csv").read_text().splitlines())
    scan = max((find_only_scan(real_data / row["path"]) for row in rows if row["phase"] == "venous"), key=len)
    hu, size = scan.read()[::-1], 256
    steps = FIELD_OF_VIEW_MM / size / np.array(scan.pixel_spacing_mm)
    corner = (np.array(hu.shape[1:]) - steps * size) / 2
    images = [ndimage.affine_transform(image, steps, corner, (size, size), order=1, cval=-1000) for image in hu]
    return create_dicom_datasets(np.array(images).round(), scan.positions_mm[::-1])


@pytest.mark.parametrize("first_count", [15, 60])
def test_pause_within_real_series_causes_no_misrouting(
    start_service, create_destination, send_datasets, real_data, first_count
):
    venous, other = create_destination("venous").start(), create_destination("other").start()
    forwards = [f"--forward={phase}={other.address}" for phase in ("non-contrast", "arterial", "delayed", "review")]
    service = start_service(
        "--forward",
        f"venous={venous.address}",
        *forwards,
        config=RETENTION_CONFIG + "incomplete_settle_s = 6",
        bundled=True,
    )
    datasets = read_longest_venous_series(real_data)
    send_datasets(service, datasets[:first_count])
    wait_until(lambda: " waiting " in service.log or " routed " in service.log)
    send_datasets(service, datasets[first_count:])
    wait_until(lambda: venous.uids == get_uids(datasets), timeout_s=30)
    assert other.files == []


@pytest.mark.parametrize("incomplete_settle_s", [0.5, 600], ids=["long pauses", "short pauses"])
def test_random_batches_and_restarts_deliver_each_phase_completely(
    start_service, create_destination, send_datasets, incomplete_settle_s
):
    arterial_node, venous_node = create_destination("arterial").start(), create_destination("venous").start()
    arterial = build_dicom_series("arterial")
    venous = build_dicom_series("venous", number=2, AcquisitionNumber=2, InstanceNumber=lambda index: 20 + index)
    set_tags(venous, SeriesInstanceUID=arterial[0].SeriesInstanceUID, SeriesNumber=1)
    forwards = [f"--forward=arterial={arterial_node.address}", f"--forward=venous={venous_node.address}"]
    service = start_service(*forwards, config=f"{RETENTION_CONFIG}incomplete_settle_s = {incomplete_settle_s}")
    shuffled = random.Random(0).sample(arterial + venous, 22)
    for count, start in enumerate(range(0, 22, 8), 1):
        send_datasets(service, shuffled[start : start + 8])
        wait_until(lambda count=count: service.log.count(" routed ") + service.log.count(" waiting ") >= count)
        if count == 2:
            service.kill()
            service.start()
    wait_until(lambda: arterial_node.uids >= get_uids(arterial) and venous_node.uids >= get_uids(venous), timeout_s=30)
    if incomplete_settle_s == 600:  # after a long pause, a partial series may have been routed as another phase
        assert len(arterial_node.files) == len(venous_node.files) == 11


def test_open_association_delays_routing(start_service, create_destination):
    liver = create_destination("liver").start()
    service = start_service("--forward", f"venous={liver.address}", config="incomplete_settle_s = 600")
    (sender := AE()).add_requested_context(uid.CTImageStorage, uid.ExplicitVRLittleEndian)
    association = sender.associate("127.0.0.1", service.port, ae_title="CTPHASE")
    assert {association.send_c_store(dataset).Status for dataset in build_dicom_series()} == {0}
    time.sleep(2)
    assert "ct_phase_studies_open 1" in service.metrics and " routed " not in service.log
    association.release()
    service.wait_until_empty()
    assert liver.uids == get_uids(build_dicom_series())


@pytest.mark.parametrize("resend_time", ["before routing", "after delivery", "while the destination is down"])
def test_latest_instance_version_is_delivered(start_service, create_destination, send_datasets, resend_time):
    liver = create_destination("liver")
    if resend_time != "while the destination is down":
        liver.start()
    options = ["--settle", 3] if resend_time == "before routing" else []
    service = start_service(
        "--forward", f"venous={liver.address}", "--report-to", liver.address, *options, config=RETENTION_CONFIG
    )
    send_datasets(service, build_dicom_series(AccessionNumber="WRONG"))
    if resend_time != "before routing":
        service.wait_for_event("routed")
    send_datasets(service, build_dicom_series(AccessionNumber="RIGHT")[4:5])
    service.wait_for_event("routed", count=1 if resend_time == "before routing" else 2)
    if resend_time == "while the destination is down":
        liver.start()
    wait_until(lambda: not any(service.spool.glob("outboxes/*/[0-9]*")), timeout_s=30)

    images = [dataset.AccessionNumber for dataset in liver.datasets if dataset.Modality == "CT"]
    assert images == ["WRONG"] * 4 + ["RIGHT"] + ["WRONG"] * 6
    assert "RIGHT" in {dataset.AccessionNumber for dataset in liver.datasets if dataset.Modality == "SR"}
    assert [(record["n_slices"], record["codes"]) for record in service.records] == [(11, [])]


def test_distinct_slices_with_same_instance_uid_are_all_retained(start_service, send_datasets):
    service = start_service("--report-only")
    send_datasets(service, build_dicom_series(SOPInstanceUID="1.2.3.4"))
    service.wait_for_event("routed")
    assert [record["n_slices"] for record in service.records] == [11]


def test_full_spool_evicts_only_decided_instances(start_service, create_destination, send_datasets, tmp_path):
    liver = create_destination("liver").start()
    write_series(build_dicom_series(), tmp_path / "one study")
    study_mb = sum(file.stat().st_size for file in (tmp_path / "one study").iterdir()) / 2**20
    service = start_service(
        "--forward", f"venous={liver.address}", config=RETENTION_CONFIG + f"max_spool_mb = {2.1 * study_mb}"
    )
    undecided = {"SeriesDescription": "VNC"}
    for count, (phase, tags) in enumerate([("venous", undecided), ("arterial", {}), ("venous", undecided)], 1):
        send_datasets(service, build_dicom_series(phase, study=str(count), **tags))
        service.wait_for_event("routed", count=count)
    rejected_transfer = send_datasets(service, build_dicom_series(study="4"), options=["--verbose"], check=False)

    assert "Refused: OutOfResources" in rejected_transfer.stdout + rejected_transfer.stderr
    assert "ct_phase_instances_evicted_total 11.0" in service.metrics
    descriptions = [pydicom.dcmread(path).SeriesDescription for path in service.spool.glob("studies/*/*")]
    assert descriptions.count("VNC") == 22


def test_expired_instances_are_logged_and_counted(start_service, send_datasets):
    service = start_service("--report-only", config="keep_s = 1")
    send_datasets(service, build_dicom_series(SeriesDescription="VNC") + build_dicom_series(number=2))
    service.wait_until_empty()
    service.wait_for_event("expired", count=2)
    for kind in ("undecided", "decided"):
        assert f'kind="{kind}" instances=11' in service.log
        assert f'ct_phase_instances_expired_total{{kind="{kind}"}} 11.0' in service.metrics


def test_keys_exclude_patient_id_and_patients_remain_separate(
    start_service, create_destination, send_datasets, stub_model, get_records
):
    best = create_destination("best").start()
    service = start_service(config=f'[[rule]]\nphase = "venous"\nvolumes = "best"\nto = "{best.address}"\n')
    first, second = build_dicom_series(PatientID="17"), build_dicom_series(number=2, PatientID="18")
    send_datasets(service, first)
    service.wait_for_event("routed")
    send_datasets(service, second)
    wait_until(lambda: best.uids == get_uids(first + second), timeout_s=30)

    (anonymous,) = get_records(build_dicom_series(PatientID=None))
    first_record, second_record = service.records
    assert (first_record["id"], first_record["study"]) == (anonymous["id"], anonymous["study"]) and second_record[
        "study"
    ] != first_record["study"]
    assert f'study="{anonymous["study"].removeprefix("study-")}' in service.log


def save_with_semicolons(path, encoding):
    rows = list(csv.reader(io.StringIO(path.read_text())))
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=";").writerows(rows)


def rotate_file(path):
    path.rename(path.with_name("results.csv.1"))
    path.touch()


RESULT_FILE_EDITS = {  # the edit, and the expected row count after two studies
    "emptied": (lambda path: path.write_bytes(b""), 1),
    "emptied by echo": (lambda path: path.write_bytes(b"\n"), 1),
    "rotated": (rotate_file, 1),
    "saved by a spreadsheet": (lambda path: save_with_semicolons(path, "cp1252"), 2),
    "saved as UTF-16": (lambda path: save_with_semicolons(path, "utf-16"), 2),
    "saved without a column": (lambda path: path.write_text(path.read_text().replace("status", "state", 1)), 1),
}


@pytest.mark.parametrize(("edit", "row_count"), RESULT_FILE_EDITS.values(), ids=RESULT_FILE_EDITS)
def test_result_file_can_be_edited_while_service_runs(start_service, send_datasets, edit, row_count):
    service = start_service("--report-only")
    send_datasets(service, build_dicom_series())
    service.wait_for_event("routed")
    edit(service.spool / "results.csv")
    send_datasets(service, build_dicom_series(study="second"))
    service.wait_for_event("routed", count=2)
    service.kill()
    service.start()
    assert len(read_results(service.spool / "results.csv")) == row_count
