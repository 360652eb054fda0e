"""The bundled model's organ measurements on phantoms outside its training data, and the phase rules that use them."""

from functools import cache

import numpy as np
import pytest
from builders import find_only_scan, write_datasets
from hypothesis import given, settings
from hypothesis import strategies as st

from ct_phase import predict_to_file, read_results
from ct_phase.data.manifests import read_manifest
from ct_phase.inference.engine import Engine
from ct_phase.inference.inputs import classify_inputs
from ct_phase.inference.phase_rules import check_phase
from ct_phase.models.anatomy import Tissue
from ct_phase.organs import MEASUREMENT_SPECS
from ct_phase.phases import PHASES
from ct_phase.recipe.shifts import Volume, generate_domain_shifts, generate_plastic_phantoms
from ct_phase.runtimes.onnx_runtime import OnnxRuntime
from ct_phase.runtimes.selection import BUNDLED_MODEL
from ct_phase.synthetic.demo_study import create_dicom_datasets
from ct_phase.synthetic.phantom import FIELD_OF_VIEW_MM, Phantom

POSITIONS_MM, MATRIX_SIZE = np.arange(-170.0, 130.0, 5.0), 192
SPACING = (5.0, FIELD_OF_VIEW_MM / MATRIX_SIZE, FIELD_OF_VIEW_MM / MATRIX_SIZE)
STAGES_BY_PHASE = {
    "non-contrast": set(),
    "arterial": {"early arterial", "late arterial"},
    "venous": {"portal venous", "nephrographic"},
    "delayed": {"equilibrium", "excretory"},
}
# Of 22 shifts per phase. The minimums are about 25% below the measured counts (17, 22, 20, 17), to allow retraining.
MIN_CORRECT_OK_COUNTS = {"non-contrast": 13, "arterial": 16, "venous": 15, "delayed": 13}
TISSUES_BY_ORGAN = {
    "aorta": [Tissue.AORTA],
    "portal_vein": [Tissue.PORTAL_VEIN],
    "vena_cava": [Tissue.VEIN],
    "liver": [Tissue.LIVER],
    "spleen": [Tissue.SPLEEN],
    "kidney": [Tissue.CORTEX, Tissue.MEDULLA],
}


@cache
def render_volume(phase):
    return Phantom(1).render_volume(phase, POSITIONS_MM, MATRIX_SIZE)


@cache
def render_tissue_map():
    return np.stack([Phantom(1).render_slice(z, MATRIX_SIZE)[1] for z in POSITIONS_MM])


def classify_volume(classify, hu, spacing=SPACING):
    (record,) = classify(hu, spacing=spacing)
    return record


@pytest.mark.parametrize("phase", PHASES)
def test_organ_measurements_match_phantom_and_phase(classify, phase):
    record = classify_volume(classify, render_volume(phase))
    assert (record["label"], record["status"], record["regions"]) == (phase, "ok", ["abdomen"])
    assert record["stage"] in (STAGES_BY_PHASE[phase] or {None})
    assert record["evidence"].startswith(f"Aorta {record['organs']['aorta']} HU, ")
    for organ in ("aorta", "vena_cava", "liver", "spleen"):
        assert record["organs"][organ] == pytest.approx(
            np.median(render_volume(phase)[np.isin(render_tissue_map(), TISSUES_BY_ORGAN[organ])]), abs=15
        )


def test_organs_are_measured_outside_model_window(classify):
    hu = np.where(render_tissue_map() == Tissue.AORTA, 640, render_volume("arterial"))
    assert classify_volume(classify, hu)["organs"]["aorta"] == pytest.approx(640, abs=15)


@pytest.mark.parametrize(
    ("lowest_mm", "highest_mm", "coverage", "regions", "absent_organs"),
    [
        (-170, 130, "whole", ["abdomen"], []),
        (-170, 20, "part", ["abdomen"], []),
        (45, 95, "part", [], ["kidney"]),
        (-170, -110, "none", [], ["liver", "spleen"]),
    ],
)
def test_z_range_reports_only_covered_anatomy(classify, lowest_mm, highest_mm, coverage, regions, absent_organs):
    record = classify_volume(
        classify, render_volume("venous")[(lowest_mm <= POSITIONS_MM) & (highest_mm >= POSITIONS_MM)]
    )
    assert (record["liver_coverage"], record["regions"]) == (coverage, regions)
    assert [record["organs"][organ] for organ in absent_organs] == [None] * len(absent_organs)


@pytest.mark.parametrize(("crop", "coverage"), [(np.s_[:, :, 48:], "part"), (np.s_[:, :, :170], "whole")])
def test_liver_is_partly_covered_only_if_image_border_cuts_it(classify, crop, coverage):
    assert classify_volume(classify, render_volume("venous")[crop])["liver_coverage"] == coverage


def test_necks_and_limbs_cover_no_liver(classify, real_data):
    scans = [scan for scan in read_manifest(real_data / "unlabelled.csv", ("", "unsure")) if not scan.phase]
    records = [record for scan in scans for record in classify(scan.open_scan())]
    assert len(records) >= 12 and {record["liver_coverage"] for record in records} <= {None, "none"}


@pytest.mark.parametrize("scale", [0.35, 0.55, 1.2])
def test_results_are_independent_of_body_size(classify, scale):
    adult_record, scaled_record = (
        classify_volume(classify, render_volume("arterial"), np.multiply(SPACING, factor)) for factor in (1, scale)
    )
    assert [scaled_record[key] for key in ("label", "status", "regions")] == [
        adult_record[key] for key in ("label", "status", "regions")
    ]
    assert scaled_record["organs"]["liver"] == pytest.approx(adult_record["organs"]["liver"], abs=5)


def test_hu_offset_reports_miscalibrated(classify):
    assert "miscalibrated" in classify_volume(classify, render_volume("non-contrast") + 30)["codes"]


@pytest.mark.slow
@pytest.mark.parametrize("phase", PHASES)
def test_domain_shifts_give_correct_label_or_review(classify, phase):
    unshifted = Volume(render_volume(phase).astype(np.float32), SPACING)
    correct_ok_count = 0
    for name, volume in generate_domain_shifts(unshifted, phase, "abdomen", limb_and_head=[]):
        (record,) = classify(volume._asdict())
        assert record["status"] in ("ok", "review"), name
        if record["status"] == "ok":
            assert record["label"] == phase, name
            correct_ok_count += 1
    assert correct_ok_count >= MIN_CORRECT_OK_COUNTS[phase]


def test_plastic_phantoms_need_review_or_are_skipped(classify):
    statuses = {name: classify(volume._asdict())[0]["status"] for name, volume in generate_plastic_phantoms()}
    assert statuses == {
        "skull of 40 HU": "review",
        "trunk of 40 HU": "review",
        "skull of 80 HU": "review",
        "trunk of 80 HU": "review",
        "skull of 120 HU": "skipped",
        "trunk of 120 HU": "skipped",
    }


def test_second_inference_pass_runs_only_for_uncertain_scans(tmp_path):
    class CountingRuntime(OnnxRuntime):
        def __call__(self, pixel_values):
            slice_counts.append(len(pixel_values))
            return super().__call__(pixel_values)

    with Engine(CountingRuntime(BUNDLED_MODEL), workers=1) as engine:
        for offset_hu, expected_pass_count in ((0, 1), (30, 2)):
            slice_counts = []
            scan = find_only_scan(
                write_datasets(
                    create_dicom_datasets(render_volume("non-contrast") + offset_hu, POSITIONS_MM),
                    tmp_path / str(offset_hu),
                )
            )
            list(next(classify_inputs(engine, [scan])))
            assert (slice_counts[0], len(slice_counts)) == (10, expected_pass_count) and slice_counts[-1] <= 22


def test_measurements_round_trip_through_csv(classify, tmp_path):
    write_datasets(create_dicom_datasets(render_volume("venous"), POSITIONS_MM), tmp_path / "export/whole")
    write_datasets(
        create_dicom_datasets(render_volume("venous")[43:54], POSITIONS_MM[43:54], series_number=2),
        tmp_path / "export/slab",
    )
    predict_to_file(tmp_path / "export", tmp_path / "results.csv")
    stored_records = read_results(tmp_path / "results.csv")
    assert stored_records == classify(tmp_path / "export") and [record["regions"] for record in stored_records] == [
        [],
        ["abdomen"],
    ]
    assert ",hu_aorta,hu_portal_vein," in (tmp_path / "results.csv").read_text()


@pytest.mark.parametrize(
    ("label", "hu", "stage"),
    [
        ("arterial", {"aorta": 310, "portal_vein": 60, "liver": 58}, "early arterial"),
        ("arterial", {"aorta": 310, "portal_vein": 120, "liver": 68}, "late arterial"),
        ("arterial", {"aorta": 310}, None),
        ("venous", {"aorta": 160, "portal_vein": 170, "liver": 110}, "portal venous"),
        ("venous", {"aorta": 125, "portal_vein": 125, "liver": 100, "cortex": 160, "medulla": 158}, "nephrographic"),
        ("delayed", {"aorta": 95, "kidney": 150, "renal_pelvis": 90}, "equilibrium"),
        ("delayed", {"aorta": 160, "kidney": 235, "renal_pelvis": 700}, "excretory"),  # Low tube voltage.
        (
            "venous",
            {"aorta": 151, "portal_vein": 166, "liver": 118, "kidney": 186, "renal_pelvis": 410},
            "portal venous",
        ),
        ("delayed", {"aorta": 70, "kidney": 90, "renal_pelvis": 700}, "excretory"),
    ],
)
def test_stage_is_derived_from_organ_hu(label, hu, stage):
    assert (check_phase(hu, label).stage, check_phase(hu, label).review_reasons) == (stage, [])


@pytest.mark.parametrize(
    ("label", "hu", "code"),
    [
        ("delayed", {}, "organs_not_found"),
        ("delayed", {"aorta": 66, "liver": 80}, "organs_not_found"),
        ("delayed", {"aorta": 66, "kidney": 55}, "organs_disagree"),
        ("arterial", {"aorta": 55}, "organs_disagree"),
        ("non-contrast", {"aorta": 90}, "organs_disagree"),
        ("non-contrast", {"aorta": 45, "heart": 400}, "organs_disagree"),  # A pulmonary angiogram.
        ("arterial", {"aorta": 270, "portal_vein": 155, "liver": 92, "kidney": 145}, "organs_disagree"),  # Split bolus.
        ("arterial", {"aorta": 165}, "organs_not_found"),
        ("arterial", {"aorta": 165, "liver": 105, "kidney": 170}, "organs_not_found"),
        ("venous", {"aorta": 260, "portal_vein": 150}, "organs_disagree"),
        ("venous", {"aorta": 160, "portal_vein": 165, "kidney": 235, "renal_pelvis": 700}, "organs_disagree"),
        ("venous", {"aorta": 112, "portal_vein": 100, "kidney": 180, "renal_pelvis": 500}, "organs_disagree"),
    ],
)
def test_phase_rules_flag_labels_unsupported_by_organ_hu(label, hu, code):
    assert [finding.code for finding in check_phase(hu, label).review_reasons] == [code]


@settings(max_examples=300)
@given(
    st.dictionaries(st.sampled_from([*MEASUREMENT_SPECS, "fat", "renal_pelvis"]), st.integers(-150, 600)),
    st.sampled_from(PHASES),
)
def test_stage_belongs_to_label_for_any_measurements(hu, label):
    phase_check = check_phase(hu, label)
    assert phase_check.stage in {None, *STAGES_BY_PHASE[label]}
    assert hu.keys() & {"aorta", "iliac_artery"} or phase_check.review_reasons
