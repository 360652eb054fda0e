import re

import numpy as np
import pydicom
import pytest
from builders import (
    JPEG_XL,
    build_dicom_series,
    build_enhanced_ct,
    build_volume,
    run_command,
    set_tags,
    wait_until,
    write_encoded,
)
from peers import Orthanc, find_program, read_dataset_bytes
from pydicom import uid
from pynetdicom import AE, _config

from ct_phase import predict
from ct_phase.synthetic.demo_study import write_series


def get_uids(datasets):
    return {dataset.SOPInstanceUID for dataset in datasets}


def write_directory(datasets, directory):
    write_series(datasets, directory)
    return directory


def build_mixed_series():
    """Return an arterial and a venous pass that have the same SeriesInstanceUID."""
    arterial = build_dicom_series("arterial", AcquisitionTime="101500")
    venous = build_dicom_series(
        "venous", number=2, AcquisitionNumber=2, AcquisitionTime="101540", InstanceNumber=lambda i: 20 + i
    )
    return arterial, set_tags(venous, SeriesInstanceUID=arterial[0].SeriesInstanceUID, SeriesNumber=1)


def format_rule(phase, to, extra_keys=""):
    return f'[[rule]]\nphase = "{phase}"\nto = "{to.address}"\n{extra_keys}\n'


def test_each_phase_is_routed_to_its_destination_and_remainder_to_review(start_service, create_destination, tmp_path):
    liver, review_node = create_destination("liver").start(), create_destination("review").start()
    arterial, venous = build_mixed_series()
    localizer = build_dicom_series(number=3, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])[:1]
    review_series = build_dicom_series("venous", number=4, SeriesDescription="VNC")
    multiphase_instance = build_enhanced_ct(
        build_dicom_series("arterial", number=5) + build_dicom_series("venous", number=5)
    )
    datasets = set_tags(
        [*arterial, *venous, *localizer, *review_series, multiphase_instance], PatientName="SECRET", PatientID="SECRET"
    )
    service = start_service("--forward", f"Portal Venous={liver.address}", "--forward", f"review={review_node.address}")

    run_command(find_program("echoscu"), "-aec", "CTPHASE", "127.0.0.1", service.port)
    service.send(write_directory(datasets, tmp_path / "in"), options=["--required"])
    service.wait_until_empty()

    assert liver.uids == get_uids(venous)
    assert review_node.uids == get_uids([*localizer, *review_series, multiphase_instance])
    assert {read_dataset_bytes(file) for file in liver.files} < {
        read_dataset_bytes(f) for f in (tmp_path / "in").iterdir()
    }
    predictions = [(r["series_number"], r["label"]) for r in service.records if r["status"] == "ok"]
    assert predictions[:2] == [(1, "arterial"), (1, "venous")]
    stored = b"".join(file.read_bytes() for file in service.spool.rglob("*") if file.is_file())
    assert "SECRET" not in service.log and b"SECRET" not in stored
    assert all(re.match(r"\d{4}-\S+ [a-z]+ ", line) for line in service.log.splitlines())
    assert service.spool.stat().st_mode & 0o777 == 0o700


def test_copy_is_new_series_and_is_ignored_when_received_again(start_service, create_destination, stub_model, tmp_path):
    viewer = create_destination("viewer").start()
    arterial, venous = build_mixed_series()
    service = start_service(
        config=format_rule("arterial", viewer, "copy = true") + format_rule("venous", viewer, "copy = true")
    )
    service.send(write_directory(arterial + venous, tmp_path / "in"))
    service.wait_until_empty()

    copies = viewer.datasets
    assert [copy.PixelData for copy in copies] == [original.PixelData for original in arterial + venous]
    assert get_uids(copies).isdisjoint(get_uids(arterial + venous))
    assert {copy.StudyInstanceUID for copy in copies} == {arterial[0].StudyInstanceUID}
    predictions = [
        (r["series_description"].split(":")[0], r["label"], r["part"])
        for r in predict(viewer.directory, model=stub_model)
    ]
    assert predictions == [("arterial", "arterial", 1), ("venous", "venous", 1)]

    service.send(viewer.directory)  # simulate a PACS that forwards every instance
    assert service.log.count(" ignored ") == len(copies) and not service.instances


def test_rules_filter_by_stage_coverage_and_best_volume(start_service, create_destination, study, tmp_path):
    late, early, best, chest = (create_destination(name).start() for name in ("late", "early", "best", "chest"))
    short = [pydicom.dcmread(file) for file in sorted((study / "series-2").iterdir())[:-5]]
    set_tags(short, SeriesInstanceUID=uid.generate_uid(), SeriesNumber=9, SOPInstanceUID=lambda _: uid.generate_uid())
    config = "keep_s = 0\n" + format_rule("arterial", late, 'stage = "Late Arterial"\ncovers = "liver"')
    config += format_rule("arterial", early, 'stage = ["early arterial"]') + format_rule(
        "arterial", best, 'volumes = "best"'
    )
    service = start_service(config=config + format_rule("arterial", chest, 'covers = ["chest"]'), bundled=True)
    service.send(study, write_directory(short, tmp_path / "short"))
    service.wait_until_empty()

    assert {dataset.SeriesNumber for dataset in late.datasets} == {2, 9}
    assert {dataset.SeriesNumber for dataset in best.datasets} == {2}
    assert early.files == chest.files == []


def test_all_transfer_syntaxes_are_accepted_and_transcoded_when_required(
    start_service, create_destination, tmp_path, monkeypatch
):
    accept_all_node, implicit_vr_node = (
        create_destination("accept-all").start(),
        create_destination("implicit-vr", "--implicit").start(),
    )
    copies = create_destination("copies").start()
    syntaxes = [
        *uid.UncompressedTransferSyntaxes,
        *(uid.RLELossless, uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.JPEG2000Lossless, uid.HTJ2KLossless, JPEG_XL),
    ]
    service = start_service(
        "--forward",
        f"venous={accept_all_node.address}",
        "--forward",
        f"venous={implicit_vr_node.address}",
        "--settle",
        2,
        config=format_rule("venous", copies, "copy = true"),
    )
    monkeypatch.setattr(_config, "STORE_SEND_CHUNKED_DATASET", True)  # storescu lacks some of these syntaxes
    for series_number, syntax in enumerate(syntaxes, 1):
        (sender := AE()).add_requested_context(uid.CTImageStorage, syntax)
        association = sender.associate("127.0.0.1", service.port, ae_title="CTPHASE")
        files = write_encoded(
            build_dicom_series(number=series_number), tmp_path / f"in-{series_number}", syntax
        ).iterdir()
        assert {association.send_c_store(file).Status for file in files} == {0}
        association.release()
    service.wait_until_empty()

    expected = np.tile(build_volume(), (len(syntaxes), 1, 1))
    assert np.array_equal(np.array([d.pixel_array for d in implicit_vr_node.datasets], int) - 1024, expected)
    assert implicit_vr_node.uids == accept_all_node.uids and len(copies.files) == len(accept_all_node.files)
    assert {d.file_meta.TransferSyntaxUID for d in accept_all_node.datasets} >= set(syntaxes[:-2])


@pytest.mark.parametrize("syntax", [uid.RLELossless, uid.JPEGBaseline8Bit])
def test_color_screenshot_preserves_colors_after_decompression(start_service, create_destination, tmp_path, syntax):
    review_node = create_destination("review", "--implicit").start()
    colors = np.zeros((32, 48, 3), np.uint8)
    colors[:16, :, 0], colors[16:, :, 2] = 200, 120
    (screenshot,) = set_tags(build_dicom_series()[:1], SOPClassUID=uid.SecondaryCaptureImageStorage)
    screenshot.set_pixel_data(colors, "RGB", 8)
    uncompressed_path, compressed_path = (
        write_directory([screenshot], tmp_path / "in") / "00001.dcm",
        tmp_path / "packed.dcm",
    )
    compress_command, proposal = (
        (["dcmcrle"], "--propose-rle") if syntax == uid.RLELossless else (["dcmcjpeg", "+eb"], "--propose-jpeg8")
    )
    run_command(find_program(compress_command[0]), *compress_command[1:], uncompressed_path, compressed_path)
    service = start_service("--forward", f"review={review_node.address}")
    service.send(compressed_path, options=[proposal])
    service.wait_until_empty()
    assert np.abs(review_node.datasets[0].pixel_array.astype(int) - colors).mean() < 3


def test_late_instances_are_classified_with_their_series_after_restart(start_service, create_destination, tmp_path):
    liver, viewer = create_destination("liver").start(), create_destination("viewer").start()
    arterial, venous = build_mixed_series()
    service = start_service(
        config="keep_decided_s = 60\n" + format_rule("venous", liver) + format_rule("venous", viewer, "copy = true")
    )
    service.send(write_directory(arterial[1:] + venous[:-2], tmp_path / "most"))
    service.wait_for_event("delivered", count=2)
    service.kill()

    service.start().send(write_directory(arterial[:1] + venous[-2:], tmp_path / "late"))
    service.wait_for_event("delivered", count=4)
    assert liver.uids == get_uids(venous)
    assert len(viewer.files) == len(venous) and len({copy.SeriesInstanceUID for copy in viewer.datasets}) == 1
    assert [(r["label"], r["n_slices"]) for r in service.records] == [("arterial", 11), ("venous", 11)]


def test_slices_received_after_series_expiry_are_routed_independently(start_service, create_destination, tmp_path):
    liver, review_node = create_destination("liver").start(), create_destination("review").start()
    forwards = ("--forward", f"venous={liver.address}", "--forward", f"review={review_node.address}")
    service = start_service(*forwards, config="incomplete_settle_s = 0.5")
    service.send(write_directory(first := build_dicom_series("venous")[:-2], tmp_path / "first"))
    service.wait_until_empty()
    service.send(write_directory(late := build_dicom_series("arterial")[-2:], tmp_path / "late"))
    service.wait_for_event("delivered", count=2)
    assert (liver.uids, review_node.uids) == (get_uids(first), get_uids(late))


def test_late_pass_of_another_phase_is_classified_separately(start_service, create_destination, tmp_path):
    arterial_node = create_destination("arteries").start()
    arterial, venous = build_mixed_series()
    service = start_service("--forward", f"arterial={arterial_node.address}")
    for count, datasets in enumerate((arterial, venous), 1):
        service.send(write_directory(datasets, tmp_path / f"in-{count}"))
        service.wait_for_event("routed", count=count)
    service.wait_until_empty()
    assert arterial_node.uids == get_uids(arterial)
    assert [record["label"] for record in service.records] == ["arterial", "venous"]


def test_initial_slices_of_stalled_transfer_are_retained_until_series_is_complete(
    start_service, create_destination, tmp_path
):
    liver, review_node = create_destination("liver").start(), create_destination("review").start()
    venous = build_dicom_series("venous")
    service = start_service(
        "--forward",
        f"venous={liver.address}",
        "--forward",
        f"review={review_node.address}",
        config="incomplete_settle_s = 0.5",
    )
    service.send(write_directory(venous[:3], tmp_path / "first"))
    service.wait_for_event("delivered")
    service.send(write_directory(venous[3:], tmp_path / "rest"))
    service.wait_until_empty()
    assert liver.uids == get_uids(venous) and review_node.uids == get_uids(venous[:3])
    assert [(record["status"], record["n_slices"]) for record in service.records] == [("ok", 11)]


def test_orthanc_sends_study_and_receives_valid_report(start_service, register_node, study, tmp_path):
    orthanc = register_node(Orthanc(tmp_path / "orthanc")).start()
    service = start_service("--report-to", orthanc.address, bundled=True)
    datasets = [pydicom.dcmread(file) for file in sorted(study.rglob("*.dcm"))]
    set_tags(
        datasets, SpecificCharacterSet="ISO_IR 100", PatientName="Müller^Jörg", PatientSex="U", StudyDate="00000000"
    )
    (study_id,) = {
        added["ParentStudy"] for added in orthanc.upload_directory(write_directory(datasets, tmp_path / "in"))
    }
    orthanc.send_request(
        "PUT", "/modalities/phases", json={"AET": "CTPHASE", "Host": "127.0.0.1", "Port": service.port}
    )
    orthanc.send_request("POST", "/modalities/phases/store", json=[study_id])

    query = {"Level": "Instance", "Query": {"Modality": "SR"}}
    (report_id,) = wait_until(lambda: orthanc.send_request("POST", "/tools/find", json=query))
    assert len(orthanc.send_request("GET", f"/studies/{study_id}")["Series"]) == 5
    (file := tmp_path / "report.dcm").write_bytes(orthanc.download_instance(report_id))
    validator_output = run_command(find_program("dciodvfy"), file, check=False, errors="replace").stderr
    assert "ComprehensiveSR" in validator_output and "Error" not in validator_output, validator_output
    assert '"late arterial"' in run_command(find_program("dsrdump"), file, errors="replace").stdout

    report = pydicom.dcmread(file)
    assert report.PatientName == "Müller^Jörg"
    volumes = [item.ContentSequence for item in report.ContentSequence if item.ValueType == "CONTAINER"]
    for items, record in zip(volumes, service.records, strict=True):
        code_meanings = {
            i.ConceptNameCodeSequence[0].CodeMeaning: i.ConceptCodeSequence[0].CodeMeaning
            for i in items
            if i.ValueType == "CODE"
        }
        assert (code_meanings["Phase"], code_meanings.get("Stage")) == (record["label"], record["stage"])
        densities = [item.MeasuredValueSequence[0].NumericValue for item in items if item.ValueType == "NUM"]
        assert densities == [hu for hu in record["organs"].values() if hu is not None]
        images = {item.ReferencedSOPSequence[0].ReferencedSOPInstanceUID for item in items if item.ValueType == "IMAGE"}
        assert images == get_uids(d for d in datasets if d.SeriesInstanceUID == record["series_uid"])


def test_reports_of_real_studies_are_valid_despite_missing_attributes(start_service, create_destination, real_data):
    pacs = create_destination("pacs").start()
    service = start_service("--report-to", pacs.address, "--settle", 2, bundled=True)
    service.send(real_data / "dicom/liver-study", real_data / "dicom/head-phantom", options=["--propose-lossless"])
    service.wait_for_event("delivered", count=2)
    assert {report.PatientID for report in pacs.datasets} == {"HCC_007", "PLASTIC"}
    for file in pacs.files:
        validator_output = run_command(find_program("dciodvfy"), file, check=False, errors="replace").stderr
        assert "ComprehensiveSR" in validator_output and "Error" not in validator_output, validator_output
