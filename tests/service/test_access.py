import os
import shutil
import socket

import pytest
import requests
from builders import ROOT, build_dicom_series, build_nifti, build_volume, run_command
from peers import find_program
from pynetdicom import AE
from pynetdicom.sop_class import Verification

from ct_phase.service.settings import read_settings
from ct_phase.synthetic.demo_study import write_series

TOKEN = "a-token-of-enough-length"
RULE = '[[rule]]\nphase = "venous"\nto = "A@127.0.0.1:1"\n'


def is_echo_accepted(service, *options):
    return run_command(find_program("echoscu"), *options, "127.0.0.1", service.port, check=False).returncode == 0


@pytest.mark.parametrize(
    ("config", "expected_message"),
    [
        ('host = "0.0.0.0"', "senders"),
        ('host = "0.0.0.0"\nsenders = ["CT1@10.0.0.1"]\nhttp_port = 8000', "CT_PHASE_HTTP_TOKEN"),
        ('senders = ["*"]', "senders 1"),
        ('senders = ["CT1@10.0.0.300"]', "senders 1"),
        ("setle_s = 3", "setle_s: there is no such key"),
        ("settle_s = -1", "settle_s"),
        ("dicom_port = 70000", "dicom_port"),
        ('ae_title = "A_TITLE_THAT_IS_TOO_LONG"', "ae_title"),
        ('report_to = "PACS:104"', "report_to"),
        ('report_to = "CTPHASE@localhost:11112"', "own dicom_port"),
        ('results = "results.xlsx"\n' + RULE, "results"),
        ('[tls]\ncertificate = "absent.pem"', "tls: certificate"),
        (RULE + RULE.replace("venous", "venus"), "rule 2, phase"),
        (RULE.replace("venous", "other"), "rule 1, phase"),
        (RULE + 'stage = "late arterial"', "rule 1: stage"),
        (RULE + 'covers = "knee"', "rule 1, covers"),
        (RULE + 'volumes = "first"', "rule 1, volumes"),
        (RULE.replace("venous", "review") + "copy = true", "rule 1: copy"),
        ('[[rule]]\nphase = "venous"', "rule 1, to: it is missing"),
        (RULE.replace("[[rule]]", "[rule]"), "[[rule]]"),
        ("settle_s = ", "is not TOML"),
        ("http_port = 8000", "there is no rule"),
        ("report_only = true\n" + RULE, "report_only"),
    ],
)
def test_invalid_configuration_error_names_the_key(cli, stub_model, tmp_path, config, expected_message):
    (file := tmp_path / "service.toml").write_text(config.replace("\n", "\r\n"), encoding="utf-8-sig")
    status, _, message = cli("serve", "--spool", tmp_path / "spool", "--config", file, "--model", stub_model)
    assert status == 2 and expected_message in message, message


def test_directory_with_unrelated_files_is_rejected_as_spool(cli, stub_model, tmp_path):
    write_series(build_dicom_series(), tmp_path / "studies" / "one")
    status, _, message = cli("serve", "--report-only", "--spool", tmp_path, "--model", stub_model)
    assert status == 2 and "holds other files" in message


def test_sender_allowlist_and_limits_are_enforced(start_service, cli, stub_model, tmp_path):
    config = 'senders = ["CT1@127.0.0.0/30", "CT2@10.0.0.1"]\nmax_associations = 1\nmax_instance_mb = 0.1'
    service = start_service("--report-only", "--settle", 600, config=config)
    assert is_echo_accepted(service, "-aet", "CT1", "-aec", "CTPHASE")
    assert not is_echo_accepted(service, "-aet", "CT2", "-aec", "CTPHASE")
    assert not is_echo_accepted(service, "-aet", "CT1", "-aec", "OTHER")

    (sender := AE("CT1")).add_requested_context(Verification)
    assert not sender.associate(
        "127.0.0.1", service.port, ae_title="CTPHASE", bind_address=("127.0.0.9", 0)
    ).is_established
    association = sender.associate("127.0.0.1", service.port, ae_title="CTPHASE")
    assert association.is_established and not is_echo_accepted(service, "-aet", "CT1", "-aec", "CTPHASE")
    association.release()

    write_series(build_dicom_series(size=256)[:1], tmp_path / "large")
    assert service.send(tmp_path / "large", options=["-aet", "CT1"], check=False).returncode
    write_series(build_dicom_series(), tmp_path / "small")
    service.send(tmp_path / "small", options=["-aet", "CT1"])
    assert len(service.instances) == 11 and "max_instance_mb" in service.log

    status, _, message = cli("serve", "--report-only", "--spool", service.spool, "--model", stub_model)
    assert status == 2 and "in use" in message


def test_http_upload_health_and_metrics_endpoints(start_service, tmp_path):
    service = start_service(
        "--report-only", config="max_upload_mb = 1", env=os.environ | {"CT_PHASE_HTTP_TOKEN": TOKEN}
    )
    write_series(build_dicom_series("arterial"), tmp_path / "in")
    archive = shutil.make_archive(tmp_path / "study", "zip", tmp_path / "in")
    build_nifti(build_volume("delayed")).to_filename(image := tmp_path / "scan.nii.gz")
    auth_headers = {"Authorization": f"Bearer {TOKEN}"}

    def post_upload(headers=auth_headers, **body):
        return requests.post(f"{service.url}/predict", headers=headers, timeout=60, **body)

    with open(archive, "rb") as file:
        assert [(r["source"], r["label"]) for r in post_upload(data=file).json()] == [("upload", "arterial")]
    assert [r["label"] for r in post_upload(files={"file": ("../../x.nii.gz", image.read_bytes())}).json()] == [
        "delayed"
    ]
    assert post_upload(data=b"no scan").status_code == 422
    assert post_upload(data=bytes(2**20 + 1)).status_code == 413
    assert (
        post_upload(headers={}, data=b"x").status_code
        == post_upload(headers={"Authorization": "Bearer é"}).status_code
        == 401
    )
    assert service.get("/health").json()["status"] == "ok"
    assert service.get("/metrics").status_code == 401
    assert 'ct_phase_http_requests_total{code="200"} 2.0' in service.get("/metrics", headers=auth_headers).text
    assert not any((service.spool / "scratch").iterdir()) and TOKEN not in service.log


def test_tls_is_used_for_inbound_and_outbound_connections(start_service, create_destination, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    run_command(
        find_program("openssl"),
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-keyout",
        key,
        "-out",
        certificate,
        *subject,
    )
    tls_options = ["--enable-tls", key, certificate, "--add-cert-file", certificate]
    liver = create_destination("liver", *tls_options).start()
    config = '[tls]\ncertificate = "certificate.pem"\nkey = "key.pem"\nauthority = "certificate.pem"'
    service = start_service("--forward", f"venous={liver.address.replace('@', '@tls://')}", config=config)
    write_series(build_dicom_series(), tmp_path / "in")

    assert not is_echo_accepted(service, "-aec", "CTPHASE")
    assert not is_echo_accepted(service, "-aec", "CTPHASE", "--anonymous-tls", "--add-cert-file", certificate)
    with socket.create_connection(("127.0.0.1", service.port)):  # an idle connection must not block other senders
        service.send(tmp_path / "in", options=tls_options)
    service.wait_until_empty()
    assert len(liver.files) == 11
    assert requests.get(f"https://127.0.0.1:{service.http_port}/health", verify=certificate, timeout=60).ok


def test_example_settings_are_valid():
    settings = read_settings(ROOT / "deploy/service.toml", options={}, forwards=[])
    assert [rule.phase for rule in settings.rules] == ["venous", "arterial", "review"]
    assert (settings.keep_s, settings.keep_decided_s, settings.incomplete_timeout_s) == (7 * 24 * 3600, 3600, 300)
