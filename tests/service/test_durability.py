import hashlib
import os
import signal

import pytest
from builders import SIZE, build_dicom_series, wait_until
from stub_model import create_blocking_environment, create_faulty_environment

from ct_phase.synthetic.demo_study import write_series


def write_study(directory, name="test", **tags):
    write_series(datasets := build_dicom_series("venous", study=name, **tags), directory)
    return {dataset.SOPInstanceUID for dataset in datasets}


def test_study_is_delivered_after_kill_at_each_stage_and_destination_address_change(
    start_service, create_destination, tmp_path
):
    offline_node, moved = create_destination("liver"), create_destination("moved")
    uids = write_study(tmp_path / "in")
    environment, gate = create_blocking_environment(tmp_path, SIZE)
    service = start_service(
        "--report-to", offline_node.address, "--forward", f"venous={offline_node.address}", env=environment
    )
    service.kill()

    service.start("--settle", 600).send(tmp_path / "in")
    service.kill()  # before the study becomes idle
    service.start()
    wait_until(lambda: "ct_phase_studies_open 0" in service.metrics)
    service.kill()  # during classification
    gate.unlink()
    service.start().wait_for_event("undelivered", count=2)
    assert "retry_in_s=2.0" in service.log
    service.process.send_signal(signal.SIGTERM)
    assert service.process.wait(20) == 0

    new_address = moved.start().address.replace("MOVED", "LIVER")
    service = start_service("--forward", f"venous={new_address}")
    service.wait_until_empty()
    assert moved.uids > uids and len(moved.uids) == len(uids) + 1


def test_full_spool_rejects_senders_without_blocking_other_destinations(start_service, create_destination, tmp_path):
    offline_node, online_node = create_destination("down"), create_destination("working").start()
    first, second = write_study(tmp_path / "first", "first"), write_study(tmp_path / "second", "second")
    forwards = ["--forward", f"venous={offline_node.address}", "--forward", f"venous={online_node.address}"]
    size_mb = sum(file.stat().st_size for file in (tmp_path / "first").iterdir()) / 2**20
    service = start_service(*forwards, config=f"max_spool_mb = {size_mb * 1.02}")
    service.send(tmp_path / "first")
    service.wait_for_event("delivered")
    assert online_node.uids == first

    rejected_transfer = service.send(tmp_path / "second", options=["--verbose"], check=False)
    assert "Refused: OutOfResources" in rejected_transfer.stdout + rejected_transfer.stderr
    assert service.get("/health").status_code == 503
    offline_node.start()
    service.wait_until_empty()
    service.send(tmp_path / "second")
    service.wait_until_empty()
    assert offline_node.uids == online_node.uids == first | second


def test_instance_is_not_acknowledged_after_write_failure(start_service, create_destination, tmp_path):
    liver = create_destination("liver").start()
    small_study_uids = write_study(tmp_path / "small")
    write_series(build_dicom_series(study="large", size=384)[:1], tmp_path / "large")
    service = start_service("--forward", f"venous={liver.address}", prefix=["prlimit", "--fsize=200000"])
    rejected_transfer = service.send(tmp_path / "large", options=["--verbose"], check=False)
    assert "Refused: OutOfResources" in rejected_transfer.stdout + rejected_transfer.stderr and not service.instances
    service.send(tmp_path / "small")
    service.wait_until_empty()
    assert liver.uids == small_study_uids


def test_study_is_delivered_after_worker_crash(start_service, create_destination, tmp_path):
    liver = create_destination("liver").start()
    uids = write_study(tmp_path / "in")
    (crash_marker := tmp_path / "crash-marker").touch()
    environment = create_faulty_environment(
        tmp_path, SIZE, f"os.path.exists({str(crash_marker)!r}) and (os.remove({str(crash_marker)!r}), os.abort())"
    )
    service = start_service("--forward", f"venous={liver.address}", env=environment)
    service.send(tmp_path / "in")
    service.wait_until_empty()
    assert liver.uids == uids and " unrouted " in service.log


@pytest.mark.slow
def test_series_is_retained_until_worker_stops_crashing(start_service, create_destination, tmp_path):
    liver = create_destination("liver").start()
    uids = write_study(tmp_path / "in")
    forward = ("--forward", f"venous={liver.address}")
    service = start_service(*forward, config="keep_s = 0", env=create_faulty_environment(tmp_path, SIZE, "os.abort()"))
    service.send(tmp_path / "in")
    service.wait_for_event("routed")
    assert "unread=11" in service.log
    service.kill()
    start_service(*forward).wait_until_empty()
    assert liver.uids == uids


def test_undelivered_instances_are_retained_after_rule_removal(start_service, create_destination, tmp_path):
    aborting_node = create_destination("broken", "--abort-after").start()
    uids = write_study(tmp_path / "in")
    service = start_service("--forward", f"venous={aborting_node.address}", config="keep_s = 0")
    service.send(tmp_path / "in")
    service.wait_for_event("undelivered", count=2)
    service.kill()
    service = start_service("--report-only", config="keep_s = 0")
    service.wait_for_event("stranded")
    assert len(service.instances) == len(uids)


def test_uids_and_ae_titles_cannot_inject_paths_or_log_fields(start_service, tmp_path):
    write_study(tmp_path / "in", StudyInstanceUID="../../../escaped", SeriesInstanceUID="/tmp/escaped\n")
    service = start_service("--report-only", "--settle", 600)
    service.send(tmp_path / "in", options=["--aetitle", '../x" y="'])
    service.wait_for_event("received")
    assert len(service.instances) == 11
    assert not any("escaped" in name for _, directories, files in os.walk(tmp_path) for name in directories + files)
    assert r'sender="../x\" y=\""' in service.log


def test_only_complete_arrivals_are_delivered_after_power_loss(start_service, create_destination, tmp_path):
    liver = create_destination("liver").start()
    uids = write_study(tmp_path / "in")
    service = start_service("--forward", f"venous={liver.address}", "--settle", 600)
    service.send(tmp_path / "in")
    service.kill()
    for file in list(service.spool.glob("studies/*/*")):  # simulate renames that were not flushed to disk
        digest = hashlib.sha256(file.read_bytes()).hexdigest()[:32]
        moved = file.rename(service.spool / "arrivals" / f"{file.parent.name}.{digest}.{file.name}")
    moved.with_stem(f"{moved.stem}0").write_bytes(moved.read_bytes()[:2000])
    service.start("--settle", 0.5).wait_until_empty()
    assert liver.uids == uids and service.records[0]["codes"] == []


def test_corrupted_spool_file_does_not_prevent_start(start_service, tmp_path):
    write_study(tmp_path / "in")
    service = start_service("--report-only", "--settle", 600)
    service.send(tmp_path / "in")
    service.kill()
    for file in service.spool.glob("studies/*/*"):
        file.write_bytes(b"corrupted")
    service.start("--settle", 0.5).wait_for_event("routed")
    assert {record["status"] for record in service.records} == {"error"} and len(service.instances) == 11
