"""As docs/code.md states, a new organ needs one table row, and a new input source one module and one registration.

Each test makes that edit in a copy of the package, and runs the copy.
"""

import csv
import json
import os
import shutil
import sys

import pytest
from builders import COMMAND, ROOT, run_command

from ct_phase import predict_to_file, sort_studies

PANCREAS_ROW = """    Organ(
        "pancreas",
        MeasurementSpec((Tissue.PANCREAS,), min_pixels=5, min_confidence=0.5),
        color="#123456",
        reference_hu=_map_phases((30, 50), (60, 140), (80, 130), (50, 90)),
        snomed_code=("15776009", "Pancreas"),
    ),
"""
PANCREAS_CONSUMERS = """
import io, json, sys
from pathlib import Path
import numpy as np, pydicom
import ct_phase
from ct_phase.apps.volumes import describe_volume
from ct_phase.models.anatomy import Tissue
from ct_phase.recipe.anatomy_evaluation import _compute_median_hu
from ct_phase.service.reports import build_report
from ct_phase.service.study_state import Volume

(record,) = ct_phase.predict(sys.argv[1])
references = tuple((pydicom.uid.CTImageStorage, uid) for uid in record.sop_instance_uids)
report = build_report("study", [Volume(record, frozenset(), references)], Path(record.files[0].path), "model")
print(json.dumps({
    "viewer": describe_volume(record)["organs"][-1]["hu"] == record["organs"]["pancreas"] is not None,
    "report": b"15776009" in report,
    "recipe": _compute_median_hu(np.full((1, 1, 1), 80), np.full((1, 1, 1), Tissue.PANCREAS)) == {"pancreas": 80},
}))
"""
PHANTOM_SOURCE = '''
"""Lists one phantom for each phase in phases.txt."""

from ct_phase.sources.entries import BatchEntries, IndexEntry


class PhantomSource:
    name, has_local_files = "phantom", False

    def supports_location(self, location):
        return location.startswith("phantom://")

    def normalize_location(self, location):
        return location

    def has_location(self, location):
        return True

    def is_location_deleted(self, location):
        return True

    def list_entries(self, locations, study_dates):
        phases = open("phases.txt").read().split()
        entries = [IndexEntry.from_remote(p[:4].encode().hex() * 2, self.name, f"{locations[0]}/{p}", p, "lab") for p in phases]
        yield BatchEntries(entries)

    def open_item(self, item):
        import numpy as np
        from ct_phase.formats.volumes.arrays import read_array
        from ct_phase.scans.scan import Origin
        from ct_phase.synthetic.phantom import FIELD_OF_VIEW_MM, Phantom

        with open("opened.txt", "a") as log:
            print(item.payloads[0], file=log)
        hu = Phantom(0).render_volume(item.payloads[0], np.arange(-120.0, 100.0, 20.0), 96, noise_hu=6)
        return read_array(hu, (20, FIELD_OF_VIEW_MM / 96, FIELD_OF_VIEW_MM / 96), Origin(item.key, item.source))
'''


@pytest.fixture
def package_copy(tmp_path):
    return shutil.copytree(ROOT / "ct_phase", tmp_path / "copy/ct_phase")


@pytest.fixture
def run_with_package_copy(package_copy, tmp_path):
    return lambda *command: run_command(
        *command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(package_copy.parent)}
    )


def replace_text(path, old, new):
    assert path.read_text().count(old) == 1
    path.write_text(path.read_text().replace(old, new))


def read_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.mark.slow
def test_organ_table_row_reaches_all_consumers_and_existing_results_stay_readable(
    package_copy, run_with_package_copy, study, tmp_path
):
    predict_to_file(study / "series-1", results := tmp_path / "results.csv")
    header, row = results.read_text().splitlines()
    results.write_text(f"{header},hu_pancreas\n{row},my note\n")
    sort_studies(venous := study / "series-3", tmp_path / "sorted")
    replace_text(package_copy / "organs.py", ")\nORGANS_BY_NAME", f"{PANCREAS_ROW})\nORGANS_BY_NAME")

    for _ in range(2):
        run_with_package_copy(*COMMAND, "predict", venous, "--output", results)
        previous, new = read_rows(results)
        assert (previous["my hu_pancreas"], previous["hu_pancreas"]) == ("my note", "") and int(new["hu_pancreas"]) > 50
    run_with_package_copy(*COMMAND, "sort", venous, "--output", "sorted")
    assert read_rows(tmp_path / "sorted/volumes.csv")[0]["hu_pancreas"] == new["hu_pancreas"]
    run_with_package_copy(*COMMAND, "explain", venous, "--output", "figures")
    (figure,) = (tmp_path / "figures").glob("*.png")
    assert json.loads(figure.with_suffix(".json").read_text())["organs"]["pancreas"] is not None
    consumers = json.loads(run_with_package_copy(sys.executable, "-c", PANCREAS_CONSUMERS, venous).stdout)
    assert consumers == {"viewer": True, "report": True, "recipe": True}


def test_input_source_requires_one_module_and_one_registration(
    package_copy, run_with_package_copy, stub_model, tmp_path
):
    (package_copy / "sources/phantom_source.py").write_text(PHANTOM_SOURCE)
    registry = package_copy / "sources/registry.py"
    replace_text(registry, "\nSOURCES:", "from ct_phase.sources.phantom_source import PhantomSource\nSOURCES:")
    replace_text(registry, "(DicomWebSource(),", "(PhantomSource(), DicomWebSource(),")
    script = f"import ct_phase; ct_phase.predict_to_file('phantom://lab', 'results.csv', model={str(stub_model)!r})"

    for phases in (["arterial", "venous"], ["venous", "delayed"]):
        (tmp_path / "phases.txt").write_text(" ".join(phases))
        run_with_package_copy(sys.executable, "-c", script)
        rows = read_rows(tmp_path / "results.csv")
        assert [(row["source"], row["label"]) for row in rows] == [
            (f"phantom://lab/{phase}", phase) for phase in phases
        ]
    assert sorted((tmp_path / "opened.txt").read_text().split()) == ["arterial", "delayed", "venous"]
