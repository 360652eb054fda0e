"""A non-CT or unreadable input gets a record with the reason, and does not affect other inputs."""

import json
import resource
import shutil
import struct
import zipfile
import zlib

import nibabel
import numpy as np
import pytest
from builders import (
    COMMAND,
    build_dicom_series,
    build_enhanced_ct,
    build_nifti,
    build_volume,
    run_command,
    write_datasets,
    write_encoded,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import uid

from ct_phase.inference.inputs import classify_inputs
from ct_phase.records.record import KEYS
from ct_phase.synthetic.phantom import Phantom

NON_CT_TAGS_BY_REASON = {
    "an MR image": {"Modality": "MR", "SOPClassUID": uid.MRImageStorage},
    "a PET image": {"Modality": "PT"},
    "a structured report": {"Modality": "SR", "PixelData": None, "Rows": None},
    "a segmentation": {"Modality": "SEG"},
    "Encapsulated PDF": {"Modality": None, "SOPClassUID": uid.EncapsulatedPDFStorage, "PixelData": None},
    "a screenshot": {"SOPClassUID": uid.SecondaryCaptureImageStorage, "ImagePositionPatient": None},
    "a colour (RGB) image": {"SamplesPerPixel": 3, "PhotometricInterpretation": "RGB"},
    "a localizer": {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]},
    "a perfusion map": {"ImageType": ["DERIVED", "PRIMARY", "PERFUSION", "RCBF"]},
    "iodine": {"ImageType": ["DERIVED", "PRIMARY", "AXIAL", "MAT_SPECIFIC"]},
    "material map": {"RescaleType": "MGML"},
    "MIP": {"ImageType": ["DERIVED", "SECONDARY", "MIP"]},
    "intensity projection": {"ImageType": ["DERIVED", "SECONDARY", "PJN"]},
    "(MIP)": {"VolumeBasedCalculationTechnique": "MAX_IP"},
    "SBI": {"ImageType": ["DERIVED", "SECONDARY", "SBI", "SBI_CSPN"], "SOPClassUID": uid.SecondaryCaptureImageStorage},
    "projection": {"SeriesDescription": "Ax_MIP 10mm"},
}


@pytest.mark.parametrize(("expected_reason", "tags"), NON_CT_TAGS_BY_REASON.items(), ids=NON_CT_TAGS_BY_REASON)
def test_non_ct_dicom_objects_are_skipped(get_records, tmp_path, expected_reason, tags):
    (record,) = get_records(write_datasets(build_dicom_series(**tags), tmp_path))
    assert (record["status"], record["label"]) == ("skipped", None)
    assert expected_reason in record["reason"]


NON_HU_TRANSFORMS_BY_REASON = {
    "scaled to 0-1": lambda hu: (hu + 1000) / 2000,
    "scaled to 0-255": lambda hu: ((hu.clip(-150, 250) + 150) / 400 * 255).astype(np.uint8),
    "not negative": lambda hu: hu + 1024,
    "normalised": lambda hu: (hu - hu.mean()) / hu.std(),
    "clipped to a window": lambda hu: hu.clip(-160, 240),
    "label mask": lambda hu: np.stack(
        [Phantom().render_slice(z_position, 96)[1] for z_position in range(-100, 100, 20)]
    ),
    "blank": lambda hu: np.full(hu.shape, -1000.0),
    "no tissue": lambda hu: hu - 2048,
    "soft tissue": lambda hu: hu * 10.0,
    "too few slices to judge: 4, and the minimum is 5": lambda hu: hu[:4],
}


@pytest.mark.parametrize(
    ("expected_reason", "transform"), NON_HU_TRANSFORMS_BY_REASON.items(), ids=NON_HU_TRANSFORMS_BY_REASON
)
def test_non_hounsfield_volumes_are_skipped(get_records, expected_reason, transform):
    (record,) = get_records(build_nifti(transform(build_volume())))
    assert (record["status"], record["label"]) == ("skipped", None)
    assert expected_reason in record["reason"]


def test_rgb_nifti_is_skipped(get_records, tmp_path):
    nibabel.Nifti1Image(np.zeros((8, 8, 8), [(channel, "u1") for channel in "RGB"]), np.eye(4)).to_filename(
        tmp_path / "a.nii"
    )
    assert "RGB" in get_records(tmp_path)[0]["reason"]


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.JPEG2000Lossless])
def test_damaged_files_are_reported_and_remaining_slices_are_classified(get_records, tmp_path, syntax):
    truncated_pixels_file, empty_file, truncated_header_file, *_ = sorted(
        write_encoded(build_dicom_series(size=192), tmp_path, syntax).iterdir()
    )
    truncated_pixels_file.write_bytes(truncated_pixels_file.read_bytes()[:-2000])
    empty_file.write_bytes(b"")
    truncated_header_file.write_bytes(truncated_header_file.read_bytes()[:400])
    records = {record["source"]: record for record in get_records(tmp_path)}
    assert (records[str(tmp_path)]["label"], records[str(tmp_path)]["n_slices"]) == ("venous", 8)
    assert records[str(tmp_path)]["warnings"] == [f"{truncated_pixels_file.name} was left out: it is truncated"]
    assert [records[str(file)]["status"] for file in (empty_file, truncated_header_file)] == ["error", "error"]
    assert "empty" in records[str(empty_file)]["reason"]
    assert "truncated" in records[str(truncated_header_file)]["reason"]


def test_series_with_too_few_intact_slices_is_error(get_records, tmp_path):
    for file in sorted(write_datasets(build_dicom_series(), tmp_path).iterdir())[3:]:
        file.write_bytes(file.read_bytes()[:-100])
    (record,) = get_records(tmp_path)
    assert (record["status"], "truncated" in record["reason"]) == ("error", True)


@pytest.mark.parametrize(
    "corrupt_content", [lambda data: data[:-500], lambda data: data[:-8] + bytes(8)], ids=["truncated", "checksum"]
)
def test_damaged_compressed_nifti_is_error(get_records, tmp_path, corrupt_content):
    build_nifti(build_volume()).to_filename(path := tmp_path / "a.nii.gz")
    path.write_bytes(corrupt_content(path.read_bytes()))
    assert get_records(path)[0]["status"] == "error"


def test_invalid_inputs_do_not_stop_remaining_inputs(engine, tmp_path):
    (tmp_path / "text.zip").write_text("not an archive")
    (tmp_path / "empty").mkdir()
    inputs = [
        tmp_path / "absent",
        tmp_path / "text.zip",
        None,
        tmp_path / "empty",
        write_datasets(build_dicom_series(), tmp_path / "good"),
    ]
    codes = [[result.record["codes"] for result in results] for results in classify_inputs(engine, inputs)]
    assert codes == [[["unreachable"]], [["damaged"]], [["unsupported"]], [], [[]]]


@pytest.mark.parametrize("z_position", ["1e308", "-1e308", "1e30"])
def test_out_of_range_positions_fail_only_their_series(get_records, tmp_path, z_position):
    write_datasets(
        build_dicom_series(ImagePositionPatient=lambda i: [0, 0, z_position if i % 2 else i]), tmp_path / "a"
    )
    write_datasets(build_dicom_series(number=2), tmp_path / "b")
    *invalid_records, valid_record = get_records(tmp_path)
    assert ([record["codes"] for record in invalid_records], valid_record["status"]) == ([["bad_geometry"]], "ok")


@pytest.fixture(scope="module")
def intact_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("intact")
    for syntax in (
        uid.ImplicitVRLittleEndian,
        uid.DeflatedExplicitVRLittleEndian,
        uid.JPEGLosslessSV1,
        uid.JPEGLSLossless,
        uid.JPEG2000Lossless,
        uid.RLELossless,
    ):
        write_encoded([build_enhanced_ct(build_dicom_series())], directory / syntax.keyword, syntax)
    for name in ("a.nii", "a.nii.gz"):
        build_nifti(build_volume()).to_filename(directory / name)
    shutil.make_archive(
        directory / "study", "zip", write_datasets(build_dicom_series(), tmp_path_factory.mktemp("loose"))
    )
    return sorted(path for path in directory.rglob("*") if path.is_file())


@settings(max_examples=120)
@given(data=st.data())
def test_randomly_corrupted_file_gives_valid_records(get_records, intact_files, tmp_path_factory, data):
    original = data.draw(st.sampled_from(intact_files))
    content = bytearray(original.read_bytes())
    rng = np.random.default_rng(data.draw(st.integers(0, 2**32)))
    for offset in rng.integers(rng.choice([400, 3000, len(content)]), size=rng.integers(1, 30)):
        content[offset] = rng.integers(256)
    path = tmp_path_factory.mktemp("damaged") / original.name
    path.write_bytes(content[: rng.choice([len(content), rng.integers(len(content))])])
    records = get_records(path)
    assert records
    assert all(tuple(record) == KEYS and (record["status"] == "ok" or record["reason"]) for record in records)


def test_declared_sizes_over_limits_are_rejected_within_memory_limit(tmp_path):
    write_datasets(build_dicom_series(Rows=60_000, Columns=60_000)[:1], tmp_path, "matrix.dcm")
    header = build_nifti(build_volume()).header
    header.set_data_shape((4000, 4000, 30_000))
    (tmp_path / "voxels.nii").write_bytes(header.binaryblock + bytes(1000))
    (tmp_path / "voxels.mha").write_text(
        "NDims = 3\nDimSize = 4000 4000 4000\nElementType = MET_SHORT\nElementDataFile = LOCAL\n"
    )
    with zipfile.ZipFile(tmp_path / "bomb.zip", "w") as archive:
        archive.writestr("a.dcm", b"x")
        archive.infolist()[0].file_size = 2**40
    deflated_path = next(
        write_encoded(build_dicom_series()[:1], tmp_path / "deflated", uid.DeflatedExplicitVRLittleEndian).iterdir()
    )
    deflated_content = deflated_path.read_bytes()
    compressor = zlib.compressobj(wbits=-zlib.MAX_WBITS)
    compressed_megabyte = compressor.compress(bytes(2**20)) + compressor.flush(zlib.Z_FULL_FLUSH)
    deflated_path.write_bytes(
        deflated_content[: 144 + struct.unpack_from("<I", deflated_content, 140)[0]] + compressed_megabyte * 4096
    )

    def limit_address_space():
        resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))

    process = run_command(
        *COMMAND, "predict", tmp_path, "--format", "jsonl", check=False, preexec_fn=limit_address_space
    )
    records = [json.loads(line) for line in process.stdout.splitlines()]
    assert process.returncode == 1
    assert [(record["status"], "limit" in record["reason"]) for record in records] == [("error", True)] * 5
