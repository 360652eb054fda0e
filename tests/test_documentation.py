"""Run the documentation examples on a synthetic study that has a localizer, as real studies do."""

import re
import shlex
import shutil

import pytest
from builders import ROOT, build_dicom_series, build_nifti, find_only_scan, write_datasets
from datasets import Dataset

from ct_phase import BUNDLED_MODEL, predict_to_file
from ct_phase.cli import build_parser

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These need a server, a browser, a GPU, a trained model, a cluster or an empty directory. Other tests run them.
_PARSE_ONLY_COMMANDS = re.compile(r"^ct-phase (review|serve|publish|finetune|evaluate) |://|--model|--scheduler|--save")
_NEEDS_DOWNLOAD_OR_TRAINING = re.compile(r"facebook/|runs/export-table|trust_remote_code")


def extract_blocks(page):
    """Return (language, code) pairs, with the continuation lines of commands joined."""
    return re.findall(r"(?ms)^```(python|bash)\n(.*?)^```", page.read_text().replace("\\\n", " "))


@pytest.fixture
def workspace(study, tmp_path, monkeypatch):
    """Change to a working directory that contains the files used by the examples."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(study, "study", ignore=shutil.ignore_patterns("series-4"))
    write_datasets(
        build_dicom_series(number=9, study="demo 0", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])[:1],
        tmp_path / "study/localizer",
    )
    shutil.copytree("study", "export")
    build_nifti(find_only_scan("study/series-3").read(), spacing=(7.5, 1.5, 1.5)).to_filename("a.nii.gz")
    shutil.make_archive("b", "zip", "study/series-1")
    (tmp_path / "clinical.csv").write_text("PatientID,age\nSYNTHETIC,60\n")
    (tmp_path / "corrections.csv").write_text("id,phase\n")
    shutil.copy(tmp_path / "corrections.csv", "c.csv")
    predict_to_file("export", "results.csv")
    return tmp_path


@pytest.mark.parametrize("page", [page for page in PAGES if extract_blocks(page)], ids=lambda page: page.name)
def test_documentation_examples_run(page, workspace, cli):
    namespace = {"table": Dataset.from_dict({"path": ["a.nii.gz"]})}
    for language, code in extract_blocks(page):
        code = re.sub(r"(?<!\w)/export", "export", code).replace('"org/ct-phase-bert"', repr(str(BUNDLED_MODEL)))
        if language == "python" and not _NEEDS_DOWNLOAD_OR_TRAINING.search(code):
            exec(compile(code, page.name, "exec"), namespace)
        for command in re.findall(r"(?m)^(?:\./run )?(ct-phase .*?)(?: &)?$", code) if language == "bash" else ():
            arguments = shlex.split(command, comments=True)[1:]
            build_parser().parse_args(arguments)
            if not _PARSE_ONLY_COMMANDS.search(command):
                status, _, message = cli(*arguments)
                assert status == 0, f"{command}\n{message}"
