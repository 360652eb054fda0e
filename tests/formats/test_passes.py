"""Acquisition times and StackID separate the passes of one series."""

import numpy as np
import pytest
from builders import (
    POSITIONS_MM,
    build_dicom_series,
    build_enhanced_ct,
    build_sequence,
    build_volume,
    find_only_scan,
    list_scans,
    write_datasets,
)
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from pydicom import uid

from ct_phase import find_scans
from ct_phase.synthetic.demo_study import create_dicom_datasets

START_TIME_S = 36_000  # 10:00:00


def format_dicom_time(seconds):
    return f"{seconds // 3600 % 24:02}{seconds // 60 % 60:02}{seconds % 60:02}"


def build_pass(fill_hu, positions, start_s, first_instance_number, slices_per_acquisition=4):
    """Return the datasets of one pass in which every pixel equals `fill_hu`.

    The acquisition number increases by 1, and the time by 1 s, every `slices_per_acquisition` slices.
    """
    datasets = create_dicom_datasets(np.full((len(positions), 8, 8), fill_hu), np.array(positions, float))
    for index, dataset in enumerate(datasets):
        dataset.SOPInstanceUID, dataset.InstanceNumber = uid.generate_uid(), first_instance_number + index
        dataset.AcquisitionNumber = first_instance_number + index // slices_per_acquisition
        dataset.AcquisitionTime = (
            None if start_s is None else format_dicom_time(start_s + index // slices_per_acquisition)
        )
    return datasets


def read_fill_values(scan):
    return scan.read()[:, 0, 0].tolist()


PASS_STRATEGY = st.tuples(st.integers(6, 20), st.integers(-2, 2), st.sampled_from([5, 7.5]), st.booleans())


@given(
    passes=st.lists(PASS_STRATEGY, min_size=2, max_size=3),
    pause_s=st.integers(40, 300),
    slices_per_acquisition=st.sampled_from([1, 4, 8, 99]),
    start_s=st.sampled_from([START_TIME_S, 86_380]),
)
def test_overlapping_passes_with_pause_are_never_mixed(
    tmp_path_factory, passes, pause_s, slices_per_acquisition, start_s
):
    datasets = []
    for pass_index, (slice_count, offset, step, is_reversed) in enumerate(passes):
        positions = (offset + step * np.arange(slice_count))[:: -1 if is_reversed else 1]
        datasets += build_pass(
            pass_index, positions, start_s + pass_index * (pause_s + 20), 100 * pass_index + 1, slices_per_acquisition
        )
    scans = list_scans(write_datasets(datasets[::-1], tmp_path_factory.mktemp("passes")))
    assert [read_fill_values(scan) for scan in scans] == [
        [pass_index] * slice_count for pass_index, (slice_count, *_) in enumerate(passes)
    ]
    assert [scan.review_reasons for scan in scans] == [[]] * len(passes)


@pytest.mark.parametrize("start_s", [None, START_TIME_S])
@pytest.mark.parametrize("shift_mm", [0, 2])
def test_step_and_shoot_passes_are_separated_without_pause(tmp_path, start_s, shift_mm):
    second_pass = build_pass(1, shift_mm + 5 * np.arange(25), start_s and start_s + 8, 101)
    assert list(
        map(
            read_fill_values,
            list_scans(write_datasets(build_pass(0, 5 * np.arange(8), start_s, 1) + second_pass, tmp_path)),
        )
    ) == [
        [0] * 8,
        [1] * 25,
    ]


@pytest.mark.parametrize(("pause_s", "expected_codes"), [(8, []), (40, ["spans_pause"])])
def test_pass_continued_after_pause_reports_spans_pause(tmp_path, pause_s, expected_codes):
    first, second = (
        build_pass(0, 5 * np.arange(12), START_TIME_S, 1),
        build_pass(1, 5 * np.arange(12, 24), START_TIME_S + pause_s, 13),
    )
    scan = find_only_scan(write_datasets(first + second, tmp_path))
    assert (len(scan), [finding.code for finding in scan.findings]) == (24, expected_codes)


def test_single_slice_acquired_one_minute_before_is_excluded(tmp_path):
    scan = find_only_scan(
        write_datasets(
            build_pass(0, [-7], START_TIME_S, 1) + build_pass(1, 5 * np.arange(12), START_TIME_S + 60, 2), tmp_path
        )
    )
    assert (read_fill_values(scan), [finding.code for finding in scan.findings]) == ([1] * 12, ["stray_slices"])


ACQUISITION_TIME_PAIRS = {
    "midnight without a date": ({"AcquisitionTime": "235950"}, {"AcquisitionTime": "000030"}),
    "midnight with one date for all": (
        {"AcquisitionDateTime": "20000101235950"},
        {"AcquisitionDateTime": "20000101000030"},
    ),
    "the next morning": (
        {"AcquisitionDateTime": "20240131090000+0100"},
        {"AcquisitionDateTime": "20240201080000+0100"},
    ),
    "colons": ({"AcquisitionTime": "09:59:50"}, {"AcquisitionTime": "100030.25"}),
    "a date on one only": ({"AcquisitionDate": "20240101", "AcquisitionTime": "1000"}, {"AcquisitionTime": "100040"}),
}


@pytest.mark.parametrize(("first_tags", "second_tags"), ACQUISITION_TIME_PAIRS.values(), ids=ACQUISITION_TIME_PAIRS)
def test_passes_are_ordered_by_parsed_acquisition_time(tmp_path, first_tags, second_tags):
    first, second = list_scans(
        write_datasets(
            build_dicom_series("venous", **second_tags) + build_dicom_series("arterial", **first_tags), tmp_path
        )
    )
    assert_array_equal(first.read(), build_volume("arterial"))
    assert_array_equal(second.read(), build_volume("venous"))


@pytest.mark.parametrize(
    "get_stack_index", [lambda frame_index: frame_index % 2, lambda frame_index: frame_index // 11]
)
def test_stack_id_separates_otherwise_indistinguishable_passes(tmp_path, get_stack_index):
    stacks = [
        iter(build_dicom_series("arterial")[3:] + build_dicom_series("arterial")[:3]),
        iter(build_dicom_series("venous")[::-1]),
    ]
    enhanced_dataset = build_enhanced_ct([next(stacks[get_stack_index(frame_index)]) for frame_index in range(22)])
    for frame_index, groups in enumerate(enhanced_dataset.PerFrameFunctionalGroupsSequence):
        groups.FrameContentSequence = build_sequence(StackID=str(get_stack_index(frame_index) + 1))
    first, second = list_scans(write_datasets([enhanced_dataset], tmp_path))
    assert_array_equal([first.read(), second.read()], [build_volume("arterial"), build_volume("venous")])
    assert first.review_reasons == second.review_reasons == []


def test_unique_stack_id_per_slice_is_ignored(tmp_path):
    assert_array_equal(find_only_scan(write_datasets(build_dicom_series(StackID=str), tmp_path)).read(), build_volume())


@pytest.mark.parametrize("slice_count", [1, 4, 8])
@pytest.mark.parametrize("scan_delay_s", [None, 24, 60])
def test_bolus_monitoring_gives_one_rejection(tmp_path, slice_count, scan_delay_s):
    has_diagnostic_scan = scan_delay_s is not None
    datasets = [
        dataset
        for rotation in range(9)
        for dataset in build_pass(
            rotation, 30.5 + 2.5 * np.arange(slice_count), START_TIME_S + 2 * rotation, 10 * rotation + 1, 8
        )
    ]
    datasets += build_pass(99, 5 * np.arange(12), START_TIME_S + (scan_delay_s or 0), 200) * has_diagnostic_scan
    *scans, rejection = find_scans(write_datasets(datasets, tmp_path))
    assert (rejection.status, rejection.cause.code, len(rejection.origin.files)) == (
        "skipped",
        "bolus_monitoring",
        9 * slice_count,
    )
    assert list(map(read_fill_values, scans)) == [[99] * 12] * has_diagnostic_scan


def test_unique_series_uid_per_slice_gives_one_volume_with_warning(get_records, tmp_path):
    datasets = build_dicom_series(SeriesInstanceUID=lambda index: uid.generate_uid())
    for index, dataset in enumerate(datasets):
        write_datasets([dataset], tmp_path / str(index))
    for input_ in (tmp_path, datasets):
        (record,) = get_records(input_)
        assert (record["n_slices"], record["label"], record["codes"]) == (
            len(POSITIONS_MM),
            "venous",
            ["uid_per_slice"],
        )


def test_key_images_of_different_studies_are_not_merged(tmp_path):
    unique_uids = dict.fromkeys(("SeriesInstanceUID", "StudyInstanceUID"), lambda index: uid.generate_uid())
    assert [len(scan) for scan in list_scans(write_datasets(build_dicom_series(**unique_uids), tmp_path))] == [1] * 11


INJECTION_DELAY_CASES = [
    ("100000", "100110.5", 70.5),
    ("235930", "000040", 70),
    ("100200", "100110", None),
    ("100110", "100110", None),
    ("000000", "000110", None),
    ("020000", "100110", None),
    (None, "100110", None),
    ("100000", None, None),
]


@pytest.mark.parametrize(("injection_time", "acquisition_time", "expected_delay_s"), INJECTION_DELAY_CASES)
def test_seconds_after_injection_is_reported_only_if_plausible(
    get_records, injection_time, acquisition_time, expected_delay_s
):
    (record,) = get_records(build_dicom_series(ContrastBolusStartTime=injection_time, AcquisitionTime=acquisition_time))
    assert record["seconds_after_injection"] == expected_delay_s


def test_each_pass_of_enhanced_ct_has_separate_injection_delay(get_records):
    enhanced_dataset = build_enhanced_ct(build_dicom_series("arterial") + build_dicom_series("venous"))
    enhanced_dataset.ContrastBolusAgentSequence = build_sequence(
        ContrastAdministrationProfileSequence=build_sequence(ContrastBolusStartTime="100000")
    )
    for frame_index, groups in enumerate(enhanced_dataset.PerFrameFunctionalGroupsSequence):
        groups.FrameContentSequence = build_sequence(
            FrameAcquisitionDateTime="20240101" + format_dicom_time(START_TIME_S + (30 if frame_index < 11 else 70))
        )
    assert [record["seconds_after_injection"] for record in get_records(enhanced_dataset)] == [30, 70]


def test_cine_scan_is_not_detected_as_bolus_monitoring(tmp_path):
    acquisitions = [(table_position, rotation) for table_position in range(4) for rotation in range(3)]
    datasets = [
        dataset
        for index, (table_position, rotation) in enumerate(acquisitions)
        for dataset in build_pass(
            rotation, 5 * np.arange(4 * table_position, 4 * table_position + 4), START_TIME_S + index, 10 * index + 1
        )
    ]
    assert [read_fill_values(scan) for scan in find_scans(write_datasets(datasets, tmp_path))] == [
        [rotation] * 16 for rotation in range(3)
    ]


def test_slice_without_acquisition_time_stays_in_its_pass(tmp_path):
    second_pass = build_pass(1, 2 + 5 * np.arange(25), START_TIME_S + 300, 101)
    del second_pass[2].AcquisitionTime
    assert list(
        map(
            read_fill_values,
            list_scans(write_datasets(build_pass(0, 7 * np.arange(18), START_TIME_S, 1) + second_pass, tmp_path)),
        )
    ) == [
        [0] * 18,
        [1] * 25,
    ]


def test_pause_is_detected_from_content_time(tmp_path):
    scan = find_only_scan(
        write_datasets(
            build_dicom_series(ContentTime=lambda index: format_dicom_time(START_TIME_S + 40 * (index > 4))), tmp_path
        )
    )
    assert [finding.code for finding in scan.findings] == ["spans_pause"]


@pytest.mark.parametrize("series_uid", [lambda index: f"1.2.3.{index}", lambda index: f"hash{index}"])
def test_slices_with_unique_series_uids_are_merged_despite_duplicates(tmp_path, series_uid):
    datasets = build_dicom_series(SeriesInstanceUID=series_uid)
    assert_array_equal(find_only_scan(write_datasets(datasets + datasets[3:6], tmp_path)).read(), build_volume())
