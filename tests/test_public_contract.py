"""Documented and stored names. A change to one of these lists breaks users' programs."""

from typing import get_args

import ct_phase
from ct_phase import findings
from ct_phase.cli import build_parser
from ct_phase.records.record import KEYS

EXPORTS = """
BUNDLED_MODEL CTMAEConfig CTMAEEncoder CTMAEForPreTraining CTOrganConfig CTOrganEncoder CTPhase3DConfig CTPhase3DModel
CTPhaseBertConfig CTPhaseBertForSequenceClassification CTPhaseConfig CTPhaseImageProcessor CTPhaseModel CTPhasePipeline
CTTimmConfig CTTimmEncoder Preprocessing Record Rejection Scan Summary best_volumes find_scans hanging_order predict
predict_to_file read_results sort_studies
"""
RECORD_KEYS = """
id model source study_uid series_uid series_number series_description part n_slices slice_spacing_mm coverage_mm status
label score scores reason warnings header_label codes organs regions liver_coverage stage evidence
seconds_after_injection acquisition_time_s study stamp format_version
"""
CODES = """
unreachable damaged unsupported over_limit bad_geometry crashed timed_out model_failed incomplete_listing internal_error
not_ct not_hu too_few_slices bolus_monitoring
unsure unknown_anatomy short_coverage odd_field_of_view no_bone steep_tilt guessed_geometry mixed_passes spans_pause
virtual_non_contrast unusual_energy axes_misfit zero_filled subtraction organs_disagree organs_not_found miscalibrated
streaked identical_slices
resliced uneven_spacing tilted no_orientation placed_by_location damaged_slices unplaced_slices duplicate_slices
repeated_positions stray_slices uid_per_slice registration_fill
"""


def test_exported_names_are_unchanged():
    assert sorted(ct_phase.__all__) == EXPORTS.split()
    assert all(getattr(ct_phase, name) for name in EXPORTS.split())


def test_record_keys_and_order_are_unchanged():
    assert list(KEYS) == RECORD_KEYS.split()


def test_finding_codes_are_unchanged():
    assert [code.value for code_enum in get_args(findings.FindingCode) for code in code_enum] == CODES.split()


def test_subcommands_are_unchanged():
    (subparsers,) = (action for action in build_parser()._actions if isinstance(action.choices, dict))
    assert " ".join(subparsers.choices) == "demo predict explain review sort finetune serve evaluate publish"
