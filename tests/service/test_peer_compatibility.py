"""Compatibility with the behavior of real senders, destinations, certificates and health checks."""

import socket
import ssl
import struct
import sys
from contextlib import contextmanager

import numpy as np
import pydicom
import pytest
from builders import (
    JPEG_XL,
    build_dicom_series,
    build_sequence,
    build_volume,
    find_free_port,
    run_command,
    set_tags,
    wait_until,
    write_encoded,
)
from peers import create_private_ca, find_program
from pydicom import uid
from pydicom.encaps import generate_fragments
from pynetdicom import AE, _config, evt

from ct_phase.synthetic.demo_study import write_series

MISDECLARED_NAME = "测试^样本".encode("gb18030")


def send_files(service, directory, syntax, monkeypatch):
    """Send the files' bytes unchanged."""
    monkeypatch.setattr(_config, "STORE_SEND_CHUNKED_DATASET", True)
    (sender := AE()).add_requested_context(uid.CTImageStorage, syntax)
    association = sender.associate("127.0.0.1", service.port, ae_title="CTPHASE")
    assert {association.send_c_store(file).Status for file in sorted(directory.iterdir())} == {0}
    association.release()


@contextmanager
def start_destination(syntax):
    """Yield the address of a destination for `syntax`, which dcmtk does not support, and the received datasets."""
    received, entity = [], AE("MODERN")
    entity.add_supported_context(uid.CTImageStorage, syntax)
    handlers = [(evt.EVT_C_STORE, lambda event: received.append(event.dataset) or 0)]
    server = entity.start_server(("127.0.0.1", port := find_free_port()), block=False, evt_handlers=handlers)
    try:
        yield f"MODERN@127.0.0.1:{port}", received
    finally:
        server.shutdown()


def test_copy_preserves_jpeg_xl_and_original_derivation(start_service, tmp_path, monkeypatch):
    source = build_sequence(ReferencedSOPClassUID=uid.CTImageStorage, ReferencedSOPInstanceUID="1.2.3.4")
    originals = build_dicom_series(SourceImageSequence=source, DerivationDescription="Reformatted")
    with start_destination(JPEG_XL) as (address, copies):
        service = start_service(config=f'[[rule]]\nphase = "venous"\ncopy = true\nto = "{address}"\n')
        send_files(service, write_encoded(originals, tmp_path / "in", JPEG_XL), JPEG_XL, monkeypatch)
        service.wait_until_empty()
    for copy, original in zip(sorted(copies, key=lambda copy: copy.InstanceNumber), originals, strict=True):
        assert [image.ReferencedSOPInstanceUID for image in copy.SourceImageSequence] == [
            "1.2.3.4",
            original.SOPInstanceUID,
        ]
        assert copy.PixelData == original.PixelData and copy.DerivationDescription.endswith("Reformatted")


@pytest.mark.parametrize("odd_count", [1, 2])
def test_odd_length_fragments_are_padded(start_service, create_destination, tmp_path, monkeypatch, odd_count):
    liver = create_destination("liver").start()
    directory = write_encoded(build_dicom_series(), tmp_path / "in", uid.JPEGLSLossless)
    for path in directory.iterdir():
        pixel_data = pydicom.dcmread(path).PixelData
        stream = b"".join(list(generate_fragments(pixel_data))[1:])
        fragments = [b"", stream + b"\0"] if odd_count == 1 else [b"", stream[:101], stream[101:]]
        items = b"".join(b"\xfe\xff\x00\xe0" + struct.pack("<I", len(fragment)) + fragment for fragment in fragments)
        path.write_bytes(path.read_bytes().replace(pixel_data, items))
    service = start_service("--forward", f"venous={liver.address}")
    send_files(service, directory, uid.JPEGLSLossless, monkeypatch)
    service.wait_until_empty()

    assert all(len(fragment) % 2 == 0 for d in liver.datasets for fragment in generate_fragments(d.PixelData))
    assert np.array_equal(np.array([dataset.pixel_array for dataset in liver.datasets], int) - 1024, build_volume())


def test_encapsulated_icon_is_decompressed_with_image(start_service, create_destination, tmp_path):
    liver = create_destination("liver", "--implicit").start()
    pixels = bytes(range(256))
    icon = build_sequence(
        Rows=16, Columns=16, SamplesPerPixel=1, PhotometricInterpretation="MONOCHROME2", PixelRepresentation=0
    )
    set_tags(icon, BitsAllocated=8, BitsStored=8, HighBit=7)[0].add_new("PixelData", "OB", pixels)
    write_series(build_dicom_series(IconImageSequence=icon), tmp_path / "in")
    for path in (tmp_path / "in").iterdir():
        run_command(find_program("dcmcjpeg"), path, path)
    service = start_service("--forward", f"venous={liver.address}")
    service.send(tmp_path / "in", options=["--propose-lossless"])
    service.wait_until_empty()
    assert [dataset.IconImageSequence[0].PixelData for dataset in liver.datasets] == [pixels] * 11


def test_misdeclared_text_bytes_are_preserved_in_reports_copies_and_conversions(
    start_service, create_destination, tmp_path
):
    pacs = create_destination("pacs", "--implicit").start()
    placeholder = "X" * len(MISDECLARED_NAME)
    write_series(
        build_dicom_series(SpecificCharacterSet="ISO_IR 192", PatientName=placeholder, SeriesDescription=placeholder),
        tmp_path / "in",
    )
    for path in (tmp_path / "in").iterdir():
        path.write_bytes(path.read_bytes().replace(placeholder.encode(), MISDECLARED_NAME))
    rule = f'[[rule]]\nphase = "venous"\ncopy = true\nto = "{pacs.address}"\n'
    service = start_service("--report-to", pacs.address, "--forward", f"venous={pacs.address}", config=rule)
    service.send(tmp_path / "in")
    service.wait_until_empty()

    received = list(map(pydicom.dcmread, pacs.files))
    assert [dataset.get_item("PatientName").value.rstrip() for dataset in received] == [MISDECLARED_NAME] * 23
    descriptions = {dataset.get_item("SeriesDescription").value.rstrip() for dataset in received}
    assert descriptions == {MISDECLARED_NAME, b"venous: " + MISDECLARED_NAME, b"Contrast phases"}


def test_presentation_context_accepts_first_supported_transfer_syntax(start_service):
    service, sender = start_service("--report-only"), AE()
    supported_syntaxes = [uid.ExplicitVRLittleEndian, uid.JPEG2000Lossless]
    for syntax in supported_syntaxes:
        sender.add_requested_context(uid.CTImageStorage, [uid.MPEG2MPML, syntax, uid.ImplicitVRLittleEndian])
    association = sender.associate("127.0.0.1", service.port, ae_title="CTPHASE")
    assert [context.transfer_syntax[0] for context in association.accepted_contexts] == supported_syntaxes
    association.release()


def test_health_checks_and_idle_connections_use_no_association_slot(start_service):
    service = start_service("--report-only", config="max_associations = 2")
    idle_connections = [socket.create_connection(("127.0.0.1", service.port)) for _ in range(6)]
    for request in [b"", b"GET /health HTTP/1.0\r\n\r\n"] * 6:
        with socket.create_connection(("127.0.0.1", service.port)) as health_check:
            health_check.sendall(request)
    echo_command = (find_program("echoscu"), "-aec", "CTPHASE", "127.0.0.1", service.port)
    wait_until(lambda: run_command(*echo_command, check=False).returncode == 0, timeout_s=10)
    for connection in idle_connections:
        connection.close()


def test_private_ca_without_extensions_is_trusted_and_failed_handshakes_are_logged(
    start_service, create_destination, tmp_path
):
    authority, certificate, key = create_private_ca(tmp_path / "trusted")
    _, unknown_certificate, unknown_key = create_private_ca(tmp_path / "unknown")
    trusted_options = ["--enable-tls", key, certificate, "--add-cert-file", authority]
    untrusted_options = ["--enable-tls", unknown_key, unknown_certificate, "--add-cert-file", authority]
    destinations = [
        create_destination("liver", *trusted_options).start(),
        create_destination("untrusted", *untrusted_options).start(),
    ]
    forwards = [f"--forward=venous={node.address.replace('@', '@tls://')}" for node in destinations]
    service = start_service(
        *forwards, config=f'[tls]\ncertificate = "{certificate}"\nkey = "{key}"\nauthority = "{authority}"'
    )
    write_series(build_dicom_series(), tmp_path / "in")

    assert service.send(tmp_path / "in", options=untrusted_options, check=False).returncode
    service.send(tmp_path / "in", options=trusted_options)
    with socket.create_connection(("127.0.0.1", service.http_port)) as connection, pytest.raises(ssl.SSLError):
        ssl.create_default_context().wrap_socket(connection, server_hostname="127.0.0.1")
    for event in ("delivered", "undelivered"):
        service.wait_for_event(event)
    wait_until(lambda: "TLS failed: tlsv1 alert unknown ca" in service.log, timeout_s=10)
    assert [len(node.files) for node in destinations] == [11, 0]
    event_names = [
        line.split()[1] for line in service.log.splitlines() if "TLS failed: unable to get local issuer" in line
    ]
    assert set(event_names) == {"refused", "undelivered"}


def test_unsupported_platform_is_rejected(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    status, _, message = cli("serve", "--spool", tmp_path / "spool", "--report-only")
    assert status == 2 and "runs on Linux and macOS" in message and not (tmp_path / "spool").exists()


def test_directory_sync_uses_fullfsync_when_available(tmp_path, monkeypatch):
    from ct_phase.service import spool_directory

    commands = []
    monkeypatch.setattr(spool_directory.fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(spool_directory.fcntl, "fcntl", lambda descriptor, command: commands.append(command))
    spool_directory.sync_directory(tmp_path)
    assert commands == [51]
