import json
import pickle
import sys

import datasets
import numpy as np
import pydicom
import pytest
import torch
from builders import (
    POSITIONS_MM,
    SPACING,
    build_dicom_series,
    build_nifti,
    build_volume,
    find_only_scan,
    run_command,
    write_datasets,
)
from transformers import AutoImageProcessor, pipeline
from transformers.pipelines.pt_utils import KeyDataset

import ct_phase
from ct_phase import find_scans, predict
from ct_phase.phases import PHASES
from ct_phase.recipe.shifts import generate_blank_and_noise_volumes
from ct_phase.records.record import KEYS
from ct_phase.synthetic.phantom import Phantom


def get_labels(records):
    return [record["label"] for record in records]


def test_one_input_gives_one_record_per_volume(classify, study):
    records = classify(str(study))
    assert [(record["label"], record["status"]) for record in records] == [(phase, "ok") for phase in PHASES]
    assert all(
        tuple(record) == KEYS and sum(record["scores"].values()) == pytest.approx(1, abs=1e-4) for record in records
    )
    assert json.loads(json.dumps(records)) == records == classify(study)
    assert sorted(map(str, records[0].files)) == sorted(map(str, (study / "series-1").iterdir()))


INPUT_CONTAINERS = {
    "list": list,
    "tuple": tuple,
    "generator": lambda paths: (path for path in paths),
    "column": lambda paths: datasets.Dataset.from_dict({"scan": paths})["scan"],
    "dataset": lambda paths: datasets.Dataset.from_dict({"path": paths, "note": ["", ""]}),
    "KeyDataset": lambda paths: KeyDataset(datasets.Dataset.from_dict({"scan": paths}), "scan"),
    "array of paths": np.array,
}


@pytest.mark.parametrize("build_container", INPUT_CONTAINERS.values(), ids=INPUT_CONTAINERS)
def test_multiple_inputs_give_one_list_per_input(classify, study, build_container):
    results = classify(build_container([str(study / "series-3"), str(study / "series-1")]), batch_size=2)
    assert list(map(get_labels, results)) == [["venous"], ["non-contrast"]]


def test_empty_input_list_gives_empty_result(classify):
    assert classify([]) == []


def test_every_input_type_gives_same_scores(classify, tmp_path):
    (expected,) = classify(write_datasets(build_dicom_series(), tmp_path))
    inputs = [
        build_nifti(build_volume()),
        build_dicom_series(),
        [pydicom.dcmread(file) for file in tmp_path.iterdir()],
        {"array": build_volume(), "spacing": SPACING},
        find_only_scan(tmp_path),
    ]
    for (record,) in [*map(classify, inputs), *classify(inputs), classify(build_volume(), spacing=SPACING)]:
        assert record["scores"] == pytest.approx(expected["scores"], abs=1e-3)


def test_nine_slice_volume_is_classified(classify):
    (record,) = classify(Phantom().render_volume("arterial", np.arange(-45, 0, 5)), spacing=(5, 1.5, 1.5))
    assert record["label"] == "arterial"


def test_constructor_options_apply_to_calls(study):
    (record,) = pipeline("ct-phase", spacing=SPACING, num_workers=1)(build_volume())
    assert record["label"] == "venous"


def test_pipeline_is_picklable_and_dataset_map_is_cached(classify, study, tmp_path):
    new_pipeline = pipeline("ct-phase")
    datasets.Dataset.from_dict({"path": [str(study / "series-2")]}).save_to_disk(tmp_path)

    def map_dataset(model):
        return datasets.load_from_disk(tmp_path).map(lambda row: {"label": model(row["path"])[0]["label"]})

    first, second = map_dataset(new_pipeline), map_dataset(new_pipeline)
    assert (list(first["label"]), first.cache_files) == (["arterial"], second.cache_files)
    assert pickle.loads(pickle.dumps(new_pipeline))(study) == classify(study)


@pytest.mark.slow
def test_pipeline_hash_is_equal_across_processes(classify, study):
    classify(study, explain=True)
    code = "import ct_phase, datasets, transformers; print(datasets.fingerprint.Hasher.hash(transformers.pipeline('ct-phase')))"
    assert run_command(sys.executable, "-c", code).stdout.strip() == datasets.fingerprint.Hasher.hash(classify)


def test_array_without_spacing_is_error(classify):
    (record,) = classify(build_volume())
    assert (record["status"], "spacing" in record["reason"]) == ("error", True)


def test_label_is_independent_of_matrix_size_and_pixel_aspect_ratio(classify):
    high_resolution_hu = Phantom().render_volume("arterial", POSITIONS_MM, 1024)
    results = classify(
        [
            {"array": high_resolution_hu, "spacing": (20, 0.37, 0.37)},
            {"array": high_resolution_hu[:, ::4, ::2], "spacing": (20, 1.48, 0.74)},
        ]
    )
    assert list(map(get_labels, results)) == [["arterial"]] * 2


def test_series_description_does_not_change_scores(classify):
    (matching,), (mismatching,) = classify(
        [build_dicom_series(SeriesDescription=text) for text in ("portal venous", "arterial")]
    )
    assert matching["scores"] == mismatching["scores"]
    assert (mismatching["header_label"], mismatching.disagrees_with_header, matching.disagrees_with_header) == (
        "arterial",
        True,
        False,
    )


def test_low_confidence_gives_review_status(study):
    low_confidence_pipeline = pipeline("ct-phase", model_kwargs={"temperature": 50.0})
    (record,) = low_confidence_pipeline(study / "series-2")
    assert (record["status"], record["label"], "unsure between" in record["reason"]) == ("review", "arterial", True)


def test_blank_and_noise_volumes_are_skipped_or_need_review(classify):
    statuses = {name: classify(volume._asdict())[0]["status"] for name, volume in generate_blank_and_noise_volumes()}
    assert statuses == {
        "air": "skipped",
        "zeros": "skipped",
        "uniform noise": "skipped",
        "soft-tissue noise": "skipped",
        "noisy cylinder": "review",
    }


def test_onnx_model_matches_torch(classify, study, tmp_path):
    build_nifti(build_volume()[:5]).to_filename(tmp_path / "short.nii")
    build_nifti(np.tile(build_volume(), (9, 1, 1))).to_filename(tmp_path / "long.nii")
    for path in (study, tmp_path):
        for onnx_record, torch_record in zip(predict(path), classify(path, explain=True), strict=True):
            assert onnx_record["organs"] == pytest.approx(torch_record["organs"], abs=1)
            assert onnx_record["scores"] == pytest.approx(torch_record["scores"], abs=1e-4)
            assert [onnx_record[key] for key in ("id", "model", "status", "regions")] == [
                torch_record[key] for key in ("id", "model", "status", "regions")
            ]


def test_saved_pipeline_loads_without_trust_remote_code(classify, study, tmp_path):
    classify.save_pretrained(tmp_path)
    assert pipeline("ct-phase", model=str(tmp_path))(study, explain=True) == classify(study, explain=True)


def test_modified_weights_disable_onnx_model(study):
    modified_pipeline = pipeline("ct-phase", num_workers=1)
    assert get_labels(modified_pipeline(study / "series-2")) == ["arterial"]
    with torch.no_grad():
        modified_pipeline.model.heads[0].classifier.bias[0] += 100
    assert get_labels(modified_pipeline(study / "series-2")) != ["arterial"]


def compute_ablation_log_odds(classify, scan):
    """Return the predicted label's log odds without the most salient third of the slices, and without the least."""
    (record,) = classify(scan, explain=True)
    preprocessing, slice_indices = classify.model.config.get_preprocessing(), record["saliency"]["slice_indices"]
    pixel_values = torch.from_numpy(
        preprocessing.pixel_values(scan.iter_slices(slice_indices), slice_indices, scan.pixel_spacing_mm)[1]
    )
    pixel_values = pixel_values.to(classify.device)
    saliency_order, label_index = np.argsort(record["saliency"]["values"]), PHASES.index(record["label"])
    with torch.no_grad():
        retained_subsets = (saliency_order[: -len(saliency_order) // 3], saliency_order[len(saliency_order) // 3 :])
        return [
            classify.model(pixel_values[np.sort(subset)][None])
            .logits[0]
            .double()
            .softmax(0)[label_index]
            .logit()
            .item()
            for subset in retained_subsets
        ]


def test_removing_most_salient_slices_lowers_log_odds_more_than_removing_least_salient(classify, study):
    log_odds = np.array([compute_ablation_log_odds(classify, scan) for scan in find_scans(study)])
    assert (log_odds[:, 0] < log_odds[:, 1]).all()


def test_saliency_peak_identifies_dicom_instance(classify, study):
    saliency = classify(study / "series-2", explain=True)[0]["saliency"]
    dataset = pydicom.dcmread(study / "series-2" / f"{saliency['peak_instance_number']:05d}.dcm")
    assert dataset.ImagePositionPatient[2] == pytest.approx(saliency["peak_position_mm"])
    assert saliency["values"][saliency["slice_indices"].index(saliency["peak_slice"])] == max(saliency["values"]) > 0


def test_median_saliency_is_positive_on_typical_scans(classify, study):
    for record in classify(study, explain=True):
        values, gradients = record["saliency"]["values"], record["saliency"]["mean_gradients"]
        assert max(values) == 1 and np.median(values) > 0
        assert len(gradients) == len(values) and 0 <= min(gradients) < max(gradients) == 1


class TestRealScans:
    """These patients are not in the bundled model's training data."""

    def test_liver_study_gives_three_phases_with_stages(self, classify, real_data):
        records = classify(real_data / "dicom/liver-study")
        assert get_labels(records) == list(PHASES[:3])
        assert [(record["status"], record["stage"]) for record in records] == [
            ("ok", None),
            ("ok", "late arterial"),
            ("ok", "portal venous"),
        ]
        assert [(record["n_slices"], record["part"]) for record in records] == [(18, 1), (25, 1), (25, 2)]
        assert records[1]["series_uid"] == records[2]["series_uid"]

    def test_dicom_labels_match_downsampled_nifti(self, classify, real_data):
        reduced = classify(
            [real_data / f"volumes/{name}.nii.gz" for name in ("822c5a5b4d", "a5a318b323", "cd5d54a5d4")]
        )
        assert [records[0]["label"] for records in reduced] == get_labels(classify(real_data / "dicom/liver-study"))

    def test_incorrect_header_label_is_not_accepted(self, classify, real_data):
        (record,) = classify(real_data / "dicom/wrong-header")
        assert record["header_label"] == "arterial"
        assert record["label"] == "venous" or record["status"] == "review"

    def test_head_phantom_needs_review_and_non_ct_objects_are_skipped(self, classify, real_data):
        head, odd = classify([real_data / "dicom/head-phantom", real_data / "dicom/odd"])
        assert sorted(record["status"] for record in head) == ["review", "skipped", "skipped"]
        assert [record["status"] for record in odd] == ["skipped"] * 2

    def test_removing_most_salient_slices_lowers_log_odds_more(self, classify, real_data):
        log_odds = np.array(
            [compute_ablation_log_odds(classify, scan) for scan in find_scans(real_data / "dicom/liver-study")]
        )
        assert (log_odds[:, 0] < log_odds[:, 1]).all()


def test_default_model_loads_without_warnings_and_equals_bundled_model():
    code = """
import ct_phase
from transformers import AutoModel, pipeline
assert pipeline("ct-phase").model.fingerprint() == AutoModel.from_pretrained(ct_phase.BUNDLED_MODEL).fingerprint()
pipeline("ct-phase", model=ct_phase.BUNDLED_MODEL)
"""
    assert run_command(sys.executable, "-c", code).stderr == ""


def test_top_k_returns_highest_scores_in_descending_order(classify, study):
    (full_record,), (top_k_record,) = classify(study / "series-3"), classify(study / "series-3", top_k=2)
    assert list(top_k_record["scores"].items()) == sorted(full_record["scores"].items(), key=lambda pair: -pair[1])[:2]
    with pytest.raises(ValueError, match="top_k"):
        classify(study, top_k=0)


def test_pipeline_and_embed_script_give_same_embeddings_for_unlabeled_scans(classify, script, tmp_path):
    for series_number, phase in enumerate(PHASES[:2], 1):
        write_datasets(build_dicom_series(phase, series_number), tmp_path / "flat", name=f"{series_number}-{{}}.dcm")
    write_datasets(build_dicom_series(number=3, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])[:1], tmp_path / "flat")
    (tmp_path / "list.csv").write_text("path,patient\nflat,P1\n")
    records = {record["series_uid"]: record for record in classify(tmp_path / "flat", embeddings=True)}
    assert [record["embeddings"] is None for record in records.values()] == [False, False, True]
    for name in ("flat", "list.csv"):
        output = tmp_path / f"table-of-{name}"
        assert script("embed.py", "--data", tmp_path / name, "--output", output, "--mixed-precision", "no") == 0
        table = datasets.load_from_disk(output)
        assert list(table["phase"]) == ["unlabelled"] * 2 and len(set(table["id"])) == 2
        for row in table:
            np.testing.assert_allclose(
                row["embeddings"], records[row["series_uid"]]["embeddings"], rtol=2e-3, atol=2e-3
            )
    assert script("train_phase.py", "--data", output, "--output", tmp_path / "head") == 2


def test_processor_accepts_paths_and_nibabel_images(study, tmp_path):
    processor = AutoImageProcessor.from_pretrained(ct_phase.BUNDLED_MODEL)
    build_nifti(build_volume()).to_filename(path := tmp_path / "scan.nii.gz")
    pixel_values = processor([path, build_nifti(build_volume()), build_volume()], spacing=SPACING)["pixel_values"]
    np.testing.assert_allclose(pixel_values[:2], pixel_values[[2, 2]], atol=1e-4)
    assert len(processor(str(study), return_tensors="pt")["attention_mask"]) == 4
    with pytest.raises(ValueError, match="no such file"):
        processor(tmp_path / "absent.nii")
