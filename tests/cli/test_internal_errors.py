"""A program defect is reported as `internal_error`; a damaged input file never is."""

import json
import random

import pytest
import SimpleITK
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
from pydicom import uid
from stub_model import create_hook_environment

MUTATIONS_PER_FILE = 40
DEFECT_TARGETS = {
    "indexing": ("ct_phase.formats.dicom.image_types", "find_skip_reason"),
    "grouping": ("ct_phase.formats.dicom.sweeps", "_join_blocks"),
    "decoding": ("ct_phase.formats.dicom.codecs", "extract_stored_bits"),
    "validation": ("ct_phase.scans.validation", "check_hounsfield_values"),
}


def inject_defect(tmp_path, module, function):
    return create_hook_environment(tmp_path, module, f"module.{function} = lambda *arguments: {{}}['SECRET']")


@pytest.mark.parametrize(("module", "function"), DEFECT_TARGETS.values(), ids=DEFECT_TARGETS)
def test_worker_defect_is_reported_as_internal_error(stub_model, tmp_path, module, function):
    arguments = [
        "predict",
        write_datasets(build_dicom_series(), tmp_path / "in"),
        "--model",
        stub_model,
        "--format",
        "jsonl",
    ]
    options = {"env": inject_defect(tmp_path, module, function), "check": False}
    process = run_command(*COMMAND, *arguments, **options)
    record = json.loads(process.stdout.splitlines()[0])
    assert (process.returncode, record["codes"]) == (1, ["internal_error"]) and "--debug" in record["reason"]
    assert "SECRET" not in process.stdout + process.stderr
    assert "KeyError: 'SECRET'" in run_command(*COMMAND, "--debug", *arguments, **options).stderr


def test_cli_defect_prints_traceback_only_with_debug(stub_model, tmp_path):
    arguments = ["predict", write_datasets(build_dicom_series(), tmp_path / "in"), "--model", stub_model]
    options = {"env": inject_defect(tmp_path, "ct_phase.cli.tables", "print_records"), "check": False}
    quiet, verbose = (run_command(*COMMAND, *arguments, *flags, **options) for flags in ([], ["--debug"]))
    assert quiet.returncode == 1 and "internal error" in quiet.stderr and "Traceback" not in quiet.stderr
    assert "Traceback" in verbose.stderr


def test_damaged_files_are_never_internal_errors(get_records, tmp_path):
    originals_directory = tmp_path / "originals"
    write_datasets([build_enhanced_ct(build_dicom_series()[:6])], originals_directory, "enhanced.dcm")
    write_encoded([build_enhanced_ct(build_dicom_series()[:6])], originals_directory, uid.JPEGLSLossless)
    for name in ("ct.nii", "ct.nii.gz"):
        build_nifti(build_volume()[:6]).to_filename(originals_directory / name)
    for name in ("ct.nrrd", "ct.mha"):
        SimpleITK.WriteImage(SimpleITK.ReadImage(originals_directory / "ct.nii"), originals_directory / name)

    rng = random.Random(0)
    for original in sorted(originals_directory.iterdir()):
        for index in range(MUTATIONS_PER_FILE):
            content = bytearray(original.read_bytes())
            for _ in range(rng.choice([1, 3, 10])):
                content[rng.randrange(2000 if original.suffix == ".dcm" else 350)] = rng.choice(
                    [0, 255, rng.randrange(256)]
                )
            (path := tmp_path / f"{original.name}-{index}" / original.name).parent.mkdir()
            path.write_bytes(content[: rng.choice([len(content), len(content), rng.randrange(len(content))])])
            assert "internal_error" not in {code for record in get_records(path) for code in record["codes"]}, path
