"""No combination of links and reruns causes `sort` to lose a scan."""

import csv
import os
import shutil
from contextlib import suppress
from pathlib import Path

import nibabel
import numpy as np
import pytest
from builders import build_dicom_series, build_nifti, build_volume, find_only_scan, write_datasets
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ct_phase.errors import UsageError
from ct_phase.sorting.studies import SortOptions, sort_with_engine


@pytest.fixture(scope="module")
def run_sort(engine):
    return lambda source, output, link=False: sort_with_engine(engine, source, output, SortOptions(link=link))


def read_scan_files(directory):
    """Return the content of each regular file except CSV tables, by path, without following symlinks."""
    paths = (Path(parent, name) for parent, _, names in os.walk(directory) for name in names)
    return {path: path.read_bytes() for path in paths if not path.is_symlink() and path.suffix != ".csv"}


def read_index(output):
    return list(csv.DictReader((output / "index.csv").read_text().splitlines()))


@pytest.mark.parametrize("link", [False, True])
def test_symlink_from_input_to_output_is_rejected(run_sort, tmp_path, link):
    run_sort(write_datasets(build_dicom_series(), tmp_path / "inbox/a").parent, tmp_path / "sorted")
    shutil.rmtree(tmp_path / "inbox/a")
    (tmp_path / "inbox/done").symlink_to("../sorted")
    before = read_scan_files(tmp_path)
    with pytest.raises(UsageError, match="by a link"):
        run_sort(tmp_path / "inbox", tmp_path / "sorted", link)
    assert read_scan_files(tmp_path) == before


ACTIONS = [
    "copy",
    "link",
    "grow",
    "delete",
    "soft link",
    "hard link",
    "link directory",
    "swap",
    "swap directory",
    "edit",
]
DIRECTORY_PAIRS = st.sampled_from([("inbox", "sorted"), ("sorted", "inbox")])


def apply_action(action, target_directory, other_directory, index):
    """Simulate a user's `action` in `target_directory`. Links point into `other_directory`; `index` selects files."""
    target_files, other_files = (sorted(directory.rglob("*.dcm")) for directory in (target_directory, other_directory))
    if not (target_files and other_files):
        return
    file, other_file = target_files[index % len(target_files)], other_files[index % len(other_files)]
    match action:
        case "delete":
            shutil.rmtree(file.parent)
        case "soft link":
            (target_directory / f"{index}.dcm").symlink_to(other_file)
        case "hard link":
            file.unlink()
            file.hardlink_to(other_file)
        case "link directory":
            (target_directory / f"to-{index}").symlink_to(other_file.parents[index % 4])
        case "swap":
            file.unlink()
            file.symlink_to(other_file)
        case "swap directory":
            shutil.rmtree(file.parent)
            file.parent.symlink_to(other_file.parent)
        case "edit":
            file.write_bytes(file.read_bytes()[:-2] + bytes([index, 1]))


@settings(max_examples=150)
@given(
    first_link=st.booleans(),
    steps=st.lists(st.tuples(st.sampled_from(ACTIONS), DIRECTORY_PAIRS, st.integers(0, 7)), max_size=6),
)
@example(first_link=False, steps=[("swap directory", ("inbox", "sorted"), 0), ("grow", ("inbox", "sorted"), 0)])
@example(first_link=False, steps=[("edit", ("sorted", "inbox"), 0), ("grow", ("inbox", "sorted"), 0)])
def test_no_action_sequence_loses_a_scan(run_sort, tmp_path_factory, first_link, steps):
    root = tmp_path_factory.mktemp("links")
    inbox, output, datasets = root / "inbox", root / "sorted", build_dicom_series(size=32)
    run_sort(write_datasets(datasets[5:], inbox / "a").parent, output, first_link)
    for action, (target_directory, other_directory), index in [*steps, ("link", ("", ""), 0), ("copy", ("", ""), 0)]:
        if action == "grow":
            write_datasets([datasets[index % 5]], inbox / f"late-{index}")
        elif action not in ("copy", "link"):
            with suppress(OSError):
                apply_action(action, root / target_directory, root / other_directory, index)
        else:
            before, inputs = read_scan_files(root), read_scan_files(inbox)
            readable_files = {path: path.read_bytes() for path in inbox.rglob("*.dcm") if os.path.isfile(path)}
            try:
                run_sort(inbox, output, link=action == "link")
            except UsageError:
                assert read_scan_files(root) == before
            assert set(read_scan_files(root).values()) >= set(before.values())
            assert read_scan_files(inbox) == inputs
            assert {path: path.read_bytes() for path in readable_files} == readable_files


@pytest.mark.parametrize("link", [False, True])
@pytest.mark.parametrize("late_file_state", ["absent", "half copied"])
def test_rerun_updates_series_with_added_file(run_sort, tmp_path, link, late_file_state):
    late_path = write_datasets(build_dicom_series(), tmp_path / "in") / "003.dcm"
    content = late_path.read_bytes()
    late_path.unlink() if late_file_state == "absent" else late_path.write_bytes(content[:-100])
    run_sort(tmp_path / "in", tmp_path / "out", link)
    late_path.write_bytes(content)
    run_sort(tmp_path / "in", tmp_path / "out", link)
    (directory,) = (tmp_path / "out").glob("*/*/*")
    assert [file.read_bytes() for file in sorted(directory.iterdir())] == [
        file.read_bytes() for file in sorted(late_path.parent.iterdir())
    ]


def test_copy_that_differs_from_source_is_not_replaced(run_sort, tmp_path):
    run_sort(write_datasets(build_dicom_series(), tmp_path / "in"), tmp_path / "out")
    next((tmp_path / "out").rglob("*.dcm")).write_bytes(b"edited")
    with pytest.raises(UsageError, match="may be the only copy"):
        run_sort(tmp_path / "in", tmp_path / "out")


def test_index_lists_files_excluded_from_volumes(run_sort, tmp_path):
    datasets = build_dicom_series(ImagePositionPatient=lambda i: None if i == 0 else [0, 0, 20 * i])
    truncated_path = write_datasets([*datasets, datasets[5]], tmp_path / "in") / "010.dcm"
    truncated_path.write_bytes(truncated_path.read_bytes()[:-100])
    run_sort(tmp_path / "in", tmp_path / "out")
    rows = read_index(tmp_path / "out")
    assert sorted(row["source_file"] for row in rows) == sorted(map(str, (tmp_path / "in").iterdir()))
    reasons = {Path(row["source_file"]).stem: row["reason"] for row in rows if not row["sorted_file"]}
    assert reasons.keys() == {"000", "010", "011"}
    assert "no position" in reasons["000"] and "truncated" in reasons["010"] and "repeats" in reasons["011"]


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz"])
@pytest.mark.parametrize("volume_count", [1, 2])
def test_nifti_with_unknown_suffix_is_sorted_as_nifti(run_sort, tmp_path, suffix, volume_count):
    image = build_nifti(build_volume())
    (tmp_path / "in").mkdir()
    nibabel.Nifti1Image(np.stack([image.dataobj] * volume_count, -1), image.affine).to_filename(
        path := tmp_path / f"in/a{suffix}"
    )
    path.rename(path.with_name("scan.dat"))
    for _ in range(2):
        run_sort(tmp_path / "in", tmp_path / "out")
    sorted_files = list((tmp_path / "out").glob("*/*/*/*"))
    assert [file.name for file in sorted_files] == [f"volume{suffix}"] * volume_count
    np.testing.assert_array_equal(find_only_scan(sorted_files[0]).read(), build_volume())


@pytest.mark.parametrize("link", [False, True])
def test_rerun_updates_series_exported_with_different_file_names(run_sort, tmp_path, monkeypatch, link):
    monkeypatch.chdir(tmp_path)
    run_sort(write_datasets(build_dicom_series()[1:], Path("in")), tmp_path / "out", link)
    monkeypatch.chdir(write_datasets(build_dicom_series(), tmp_path / "in"))
    run_sort(".", tmp_path / "out", link)
    (directory,) = (tmp_path / "out").glob("*/*/*")
    np.testing.assert_array_equal(find_only_scan(directory).read(), build_volume())
