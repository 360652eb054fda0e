"""Every file that may contain a scan is either read or reported in a result row."""

import gzip
import io
import shutil
import tarfile
import zipfile

import nibabel
import pytest
from builders import build_dicom_series, build_nifti, build_volume, find_only_scan, list_scans, write_datasets
from numpy.testing import assert_array_equal

from ct_phase import find_scans
from ct_phase.sorting.studies import SortOptions, sort_with_engine


@pytest.fixture
def unpacked_directory(tmp_path):
    write_datasets(build_dicom_series("arterial"), tmp_path / "loose/dicom")
    image = build_nifti(build_volume())
    nibabel.Nifti1Pair(image.dataobj, image.affine).to_filename(tmp_path / "loose/ct.img")
    (tmp_path / "in").mkdir()
    return tmp_path / "loose"


@pytest.mark.parametrize("archive_format", ["zip", "tar", "gztar"])
def test_archive_is_read_without_extraction_and_sorted(engine, unpacked_directory, tmp_path, archive_format):
    archive = shutil.make_archive(tmp_path / "in/study", archive_format, unpacked_directory)
    scans = list_scans(tmp_path / "in")
    assert [scan.origin.source for scan in scans] == [f"{archive}/ct.hdr", f"{archive}/dicom"]
    assert_array_equal([scan.read() for scan in scans], [build_volume(), build_volume("arterial")])
    assert_array_equal(find_only_scan(f"{archive}/dicom").read(), build_volume("arterial"))
    assert len(list_scans(shutil.move(archive, tmp_path / "no suffix"))) == 2

    sort_with_engine(engine, tmp_path / "no suffix", tmp_path / "out", SortOptions(link=True))
    assert_array_equal(find_only_scan(*tmp_path.glob("out/*/3-venous")).read(), build_volume())


@pytest.mark.parametrize("archive_format", ["tar", "gztar"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 1024 * 512],
        lambda data: data[:2000].ljust(len(data), b"x"),
        lambda data: data[: len(data) // 2].ljust(len(data), b"\0"),
    ],
)
def test_damaged_tar_is_an_error(unpacked_directory, tmp_path, archive_format, damage):
    with open(shutil.make_archive(tmp_path / "in/study", archive_format, unpacked_directory), "r+b") as archive:
        content = damage(archive.read())
        archive.truncate(archive.seek(0))
        archive.write(content)
    assert [rejection.cause.code for rejection in find_scans(tmp_path / "in")] == ["damaged"]


def test_tar_with_large_record_size_is_not_reported_as_damaged(unpacked_directory, tmp_path):
    with open(shutil.make_archive(tmp_path / "in/study", "tar", unpacked_directory), "ab") as archive:
        archive.write(bytes(-archive.tell() % 2**19))
    assert len(list_scans(tmp_path / "in")) == 2


def test_oversized_tar_member_is_rejected_before_decompression(tmp_path):
    (info := tarfile.TarInfo("a.dcm")).size = 2**40
    (tmp_path / "a.tgz").write_bytes(gzip.compress(info.tobuf() + bytes(10_000)))
    assert [rejection.cause.code for rejection in find_scans(tmp_path)] == ["over_limit"]


def test_tar_symlink_is_not_followed(unpacked_directory, tmp_path):
    with tarfile.open(tmp_path / "in/a.tar", "w") as archive:
        link = tarfile.TarInfo("a.dcm")
        link.type, link.linkname = tarfile.SYMTYPE, str(unpacked_directory / "dicom/000.dcm")
        archive.addfile(link, io.BytesIO())
    assert [entry.reason for entry in find_scans(tmp_path / "in")] == ["it is a link to something outside its archive"]


def test_tar_hard_link_is_read_as_file(tmp_path):
    build_nifti(build_volume()).to_filename(tmp_path / "a.nii")
    (tmp_path / "b.nii").hardlink_to(tmp_path / "a.nii")
    with tarfile.open(tmp_path / "both.tar", "w") as archive:
        for name in ("a.nii", "b.nii", "a.nii"):
            archive.add(tmp_path / name, name)
    assert_array_equal([scan.read() for scan in list_scans(tmp_path / "both.tar")], [build_volume()] * 2)


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_duplicate_zip_member_name_is_reported(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for phase in ("arterial", "venous"):
            archive.writestr("ct.nii", build_nifti(build_volume(phase)).to_bytes())
    assert sorted(type(entry).__name__ for entry in find_scans(tmp_path)) == ["Rejection", "Scan"]


@pytest.mark.parametrize("name", ["{}.dcm.gz", "IM{}.gz", "{}"])
def test_gzipped_slices_are_read_and_sorted_decompressed(engine, unpacked_directory, tmp_path, name):
    for file in (unpacked_directory / "dicom").iterdir():
        (tmp_path / "in" / name.format(file.stem)).write_bytes(gzip.compress(file.read_bytes()))
    assert_array_equal(find_only_scan(tmp_path / "in").read(), build_volume("arterial"))
    for _ in range(2):
        sort_with_engine(engine, tmp_path / "in", tmp_path / "out", SortOptions(link=True))
    assert next(tmp_path.rglob("00001.dcm")).read_bytes() == (unpacked_directory / "dicom/000.dcm").read_bytes()


UNSUPPORTED_FILES = {
    "a.7z": b"7z\xbc\xaf\x27\x1c",
    "renamed": b"Rar!\x1a\x07\x00",
    "disc.ISO": bytes(40_000),
    "a.tar.xz": b"\xfd7zXZ",
    "a.nii.bz2": b"BZh9",
    "1.2.840.99": b"PK\x03\x04",
    "alone.img": b"pixels",
}


@pytest.mark.parametrize(("name", "content"), UNSUPPORTED_FILES.items(), ids=UNSUPPORTED_FILES)
def test_unsupported_container_is_reported(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert [(entry.origin.source, entry.cause.code) for entry in find_scans(tmp_path)] == [
        (str(tmp_path / name), "unsupported")
    ]


@pytest.mark.parametrize("target", ["gone", "patient"])
def test_broken_symlink_is_reported(tmp_path, target):
    (tmp_path / "patient").symlink_to(target)
    assert [(entry.status, entry.reason) for entry in find_scans(tmp_path)] == [("error", "it is a broken link")]


@pytest.mark.parametrize("options", [[], ["--format", "csv"], ["--output", "a.csv"]])
def test_summary_counts_ignored_files(cli, stub_model, unpacked_directory, tmp_path, monkeypatch, options):
    import SimpleITK

    SimpleITK.WriteImage(SimpleITK.ReadImage(unpacked_directory / "ct.hdr"), unpacked_directory / "other.mhd")
    (unpacked_directory / "notes.txt").write_text("hello")
    (unpacked_directory / "dicom/key.jpg").write_bytes(b"\xff\xd8")
    monkeypatch.chdir(tmp_path)
    status, _, stderr = cli("predict", unpacked_directory, "--model", stub_model, *options)
    assert (status, "3 ok" in stderr, "Passed over: 2 other file(s)" in stderr) == (0, True, True)
