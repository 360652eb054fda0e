"""Manifests, and minimal copies of the directory layouts of the paper's three datasets."""

import pickle

import numpy as np
import pytest
from builders import build_dicom_series, build_nifti, build_volume, write_datasets
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from ct_phase import Preprocessing
from ct_phase.data.downloads import read_labeled_scans
from ct_phase.data.folds import assign_folds
from ct_phase.data.slices import open_slices
from ct_phase.errors import UsageError
from ct_phase.phases import PHASES

MANIFEST_VARIANTS = {
    "clean": "path,patient,phase\nscans/a.nii,007,arterial\nscans/b.nii,8,venous\n",
    "spreadsheet": "\ufeffPath;Patient;Phase;;\r\nscans\\a.nii;007;Aterial;;\r\n;;;;\r\nscans\\b.nii;8;Portal Venous;;\r\n",
    "title row": 'My scans, 2024\n\nPHASE\t patient\tpath\n ARTERIAL \t007\t"scans/a.nii"\nportal-venous\t8\t./scans/b.nii',
    "multiline column name": 'path,patient,phase,"my\nnote"\nscans/a.nii,007,arterial,\nscans/b.nii,8,venous,x\n',
    "duplicate row": "path,patient,phase\nscans/a.nii,007,arterial\nscans/b.nii,8,venous\nscans/a.nii,007,arterial\n",
}


@pytest.fixture
def data_directory(tmp_path):
    (tmp_path / "scans").mkdir()
    for name in "ab":
        (tmp_path / f"scans/{name}.nii").touch()
    return tmp_path


@pytest.mark.parametrize("text", MANIFEST_VARIANTS.values(), ids=MANIFEST_VARIANTS)
def test_manifest_formatting_variants_are_parsed(data_directory, text):
    (data_directory / "m.csv").write_bytes(text.encode())
    assert [(scan.path, scan.patient, scan.phase) for scan in read_labeled_scans(data_directory / "m.csv")] == [
        (data_directory / "scans/a.nii", "007", "arterial"),
        (data_directory / "scans/b.nii", "8", "venous"),
    ]


def test_invalid_manifest_rows_are_reported_before_embedding(data_directory, script, capsys):
    rows = ["scans/a.nii,1,venous", "", "scans/b.nii,2,vinous", "scans/c.nii,3,venous", "scans/a.nii,1,arterial"]
    (data_directory / "m.csv").write_text("\n".join(["path,patient,phase", *rows]))
    assert script("embed.py", "--data", data_directory / "m.csv", "--output", data_directory / "out") == 2
    message = capsys.readouterr().err
    for expected in (
        "row 4: unknown phase 'vinous'",
        "row 5: there is no file or directory scans/c.nii",
        "row 6: it names the same",
    ):
        assert expected in message
    assert not (data_directory / "out").exists()


def test_manifest_part_column_selects_volume(tmp_path):
    write_datasets(
        build_dicom_series("arterial") + build_dicom_series("venous", AcquisitionNumber=2), tmp_path / "study"
    )
    (tmp_path / "m.csv").write_text("path,patient,phase,part\nstudy,1,venous,2\nstudy,1,arterial,\n")
    with_part, without_part = read_labeled_scans(tmp_path / "m.csv")
    np.testing.assert_array_equal(with_part.open_scan().read(), build_volume("venous"))
    with pytest.raises(UsageError, match="series_uid and part"):
        without_part.open_scan()


@pytest.mark.parametrize("row_template", ["{},{},{},,", "{2};{0};{1}"])
def test_vindr_layout_is_read(tmp_path, row_template):
    rows = [row_template.format("StudyInstanceUID", "SeriesInstanceUID", "Label")]
    for index, label in enumerate(("Non-contrast", "Aterial", "Venous", "Others")):
        write_datasets(
            build_dicom_series()[::-1],
            tmp_path / f"x/abdomen_phases/batch{index}/1.{index // 2}/2.{index}",
            "1.2.{}.dcm",
        )
        rows.append(row_template.format(f"1.{index // 2}", f"2.{index}", label))
    (tmp_path / "x/abdomen_phases/labels.csv").write_text("\n".join(rows))
    scans = read_labeled_scans(tmp_path)
    assert [(scan.patient, scan.phase) for scan in scans] == list(
        zip(["1.0", "1.0", "1.1", "1.1"], [*PHASES[:3], "other"], strict=True)
    )
    np.testing.assert_array_equal(scans[3].open_scan().read(), build_volume())

    (tmp_path / "x/abdomen_phases/labels.csv").write_text(
        "\n".join([*rows, row_template.format("1.0", "2.0", "Venous")])
    )
    with pytest.raises(UsageError, match="row 6: it names the same scan as row 2"):
        read_labeled_scans(tmp_path)


def test_waw_tace_layout_is_read(tmp_path):
    for name in ("ct_scans_1_4_wawtace_09_05_24/2/2_0_scan.nii.gz", "b/13/13_3_scan.nii.gz", "b/13/13_3_total.nii.gz"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        build_nifti(build_volume()).to_filename(tmp_path / name)
    assert sorted((scan.patient, scan.phase) for scan in read_labeled_scans(tmp_path)) == [
        ("13", "delayed"),
        ("2", "non-contrast"),
    ]


def test_deeplesion_layout_is_read(tmp_path):
    rows = ["File_name,Patient_index,Spacing_mm_px_,Train_Val_Test"]
    for patient, size in ((1, 96), (2, 128)):
        (series_directory := tmp_path / f"Images_png_01/Images_png/{patient:06d}_01_02").mkdir(parents=True)
        for slice_number in (39, 40):
            Image.fromarray((build_volume(size=size)[5].astype(int) + 32768).astype(np.uint16)).save(
                series_directory / f"{slice_number:03d}.png"
            )
        rows += [f'{patient:06d}_01_02_040.png,{patient},"0.8, 0.8, 5",1'] * 2
    (tmp_path / "Key_slices").mkdir()
    Image.new("RGB", (8, 8)).save(tmp_path / "Key_slices/000001_01_02_040.png")
    (tmp_path / "DL_info.csv").write_text("\n".join(rows))

    slices = open_slices(tmp_path, Preprocessing(size=96), tmp_path / "cache")
    slices = pickle.loads(pickle.dumps(slices))  # DataLoader workers receive a pickled copy.
    assert slices.patients == ["000001", "000002"]
    np.testing.assert_allclose(slices.read_slice(0), build_volume()[5].clip(-150, 250))
    assert slices.read_slice(1).shape == (96, 96)
    assert len(open_slices(tmp_path, Preprocessing(), tmp_path / "cache", include_context=True).patients) == 4
    with pytest.raises(UsageError, match="8-bit windowed pictures"):
        open_slices(tmp_path / "Key_slices", Preprocessing(), tmp_path / "cache")

    (series_directory / "040.png").write_bytes((series_directory / "040.png").read_bytes()[:200])
    with pytest.raises(UsageError, match=r"040\.png is damaged"):
        slices.read_slice(1)
    for invalid_row in ("Total,,,", '000003_01_01_001.png,3,"0.0, 0.0, 5",1'):
        (tmp_path / "DL_info.csv").write_text("\n".join([*rows, invalid_row]))
        with pytest.raises(UsageError, match="row 6: Spacing_mm_px_ must be"):
            open_slices(tmp_path, Preprocessing(), tmp_path / "cache")


def test_slice_directory_excludes_masks_and_damaged_files(tmp_path, caplog):
    write_datasets(build_dicom_series(), tmp_path / "in/dicom")
    build_nifti((build_volume() > 100).astype(np.uint8)).to_filename(tmp_path / "in/a-mask.nii")
    (tmp_path / "in/b-cut.nii").write_bytes(build_nifti(build_volume()).to_bytes()[:100_000])
    build_nifti(build_volume("arterial")).to_filename(tmp_path / "in/c-whole.nii")
    slices = open_slices(tmp_path / "in", Preprocessing(size=96), tmp_path / "cache")
    slice_sums = sorted(slices.read_slice(index).sum() for index in range(len(slices.patients)))
    assert slice_sums == sorted(np.concatenate([build_volume(), build_volume("arterial")]).clip(-150, 250).sum((1, 2)))
    message = caplog.text
    assert "a-mask.nii: it has neither air nor fat" in message and "b-cut.nii: it is truncated" in message


def test_full_disk_stops_pretraining_without_excluding_scans(tmp_path, script, capsys, monkeypatch):
    resource = pytest.importorskip("resource")
    (tmp_path / "in").mkdir()
    for name in ("a.nii", "b.nii"):
        build_nifti(build_volume()).to_filename(tmp_path / "in" / name)
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # RLIMIT_FSIZE would also truncate .pyc files.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        status = script("pretrain_mae.py", "--data", tmp_path / "in", "--epochs=1", "--output", tmp_path / "o")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    message = capsys.readouterr().err
    assert status == 1 and "stopped" in message and "Excluded" not in message


def test_pretraining_rejects_data_that_could_include_excluded_patients(data_directory, script, capsys):
    (data_directory / "test.csv").write_text("patient\n1\n")
    # An empty path cell must not resolve to the manifest's directory.
    (data_directory / "m.csv").write_text("path,patient\nscans/a.nii,1\n,2\n")
    for data, expected_message in (
        (data_directory / "scans", "names no patients"),
        (data_directory / "m.csv", "row 3: path is empty"),
    ):
        assert (
            script(
                "pretrain_mae.py",
                "--data",
                data,
                "--exclude",
                data_directory / "test.csv",
                "--output",
                data_directory / "o",
            )
            == 2
        )
        assert expected_message in capsys.readouterr().err


@given(
    st.lists(st.tuples(st.sampled_from(PHASES), st.sampled_from("abcdefgh")), min_size=5).filter(
        lambda scans: len({patient for _, patient in scans}) >= 3
    )
)
def test_folds_are_patient_disjoint_and_nonempty(scans):
    phases, patients = zip(*scans, strict=True)
    folds = assign_folds(phases, patients, 3)
    assert len(set(zip(patients, folds, strict=True))) == len(set(patients))
    assert set(folds) == {0, 1, 2}


def test_slice_cache_is_invalidated_by_added_and_changed_scans(tmp_path):
    def open_cached_slices():
        return open_slices(tmp_path, Preprocessing(size=96), tmp_path / "run")

    build_nifti(build_volume()).to_filename(tmp_path / "a.nii")
    # The cache is inside the scan directory, and writing it must not change the digest.
    assert open_cached_slices().file_versions_digest == open_cached_slices().file_versions_digest
    build_nifti(build_volume()).to_filename(tmp_path / "b.nii")
    assert len(open_cached_slices().patients) == 22
    build_nifti(build_volume("arterial")).to_filename(tmp_path / "a.nii")
    np.testing.assert_array_equal(open_cached_slices().read_slice(5), build_volume("arterial")[5].clip(-150, 250))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16"])
def test_manifest_is_read_in_excel_encodings(data_directory, encoding):
    (data_directory / "m.csv").write_text("path,patient,phase,note\nscans/a.nii,Müller,venous,€ café\n", encoding)
    assert [scan.patient for scan in read_labeled_scans(data_directory / "m.csv")] == ["Müller"]


def test_patient_ids_are_unicode_normalized(data_directory):
    (data_directory / "m.csv").write_text(
        "path,patient,phase\nscans/a.nii,Jos\u00e9,venous\nscans/b.nii,JOSE\u0301,venous", "utf-8"
    )
    assert len({scan.patient for scan in read_labeled_scans(data_directory / "m.csv")}) == 1


@pytest.mark.parametrize("next_row_note", ["", '"quoted, and closed"', 'a 5" lesion', 'about 5"', "x" * 200_000])
def test_unclosed_quote_error_names_row(data_directory, next_row_note):
    (data_directory / "m.csv").write_text(
        f'path,patient,phase,note\n\nscans/a.nii,1,venous,"see\nscans/b.nii,2,venous,{next_row_note}\n'
    )
    with pytest.raises(UsageError, match="row 3: a quote"):
        read_labeled_scans(data_directory / "m.csv")


@pytest.mark.parametrize("note", ['"two\nlines, one ""quoted"""', 'a 5" lesion', '"padded" '])
def test_valid_quotes_preserve_all_rows(data_directory, note):
    (data_directory / "m.csv").write_text(
        f"path,patient,phase,note\nscans/a.nii,1,venous,{note}\nscans/b.nii,2,venous,\n"
    )
    assert len(read_labeled_scans(data_directory / "m.csv")) == 2


def test_unclosed_quote_is_detected_in_rows_without_last_cell(data_directory):
    (data_directory / "m.csv").write_text(
        'path,patient,phase,note,more\nscans/a.nii,1,venous,"see\nscans/b.nii,2,venous,about 5"\n'
    )
    with pytest.raises(UsageError, match="row 2: a quote"):
        read_labeled_scans(data_directory / "m.csv")
