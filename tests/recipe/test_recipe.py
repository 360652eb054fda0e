"""The training recipe of the bundled model. Simulated phases must have physiologically plausible HU values."""

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from builders import ROOT, build_nifti, build_volume
from tiny_models import write_manifest

from ct_phase import CTOrganConfig, CTOrganEncoder
from ct_phase.errors import UsageError
from ct_phase.models.anatomy import Tissue
from ct_phase.recipe import phase_transforms
from ct_phase.recipe.augmentations import AUGMENTATIONS, NarrowField
from ct_phase.recipe.bodies import generate_phantom_bodies
from ct_phase.recipe.build import ORGAN_STAGE, PREPROCESSING, Recipe, build_training_dataset, train_encoder
from ct_phase.recipe.corpus import Corpus
from ct_phase.recipe.fold_evaluation import NO_SHIFT, PhaseResult
from ct_phase.recipe.images import SliceTensors
from ct_phase.recipe.landmarks import Landmarks, read_landmarks
from ct_phase.recipe.phase_transforms import SamplingRule, TransformSampler
from ct_phase.recipe.posing import Pose
from ct_phase.recipe.pseudo_labels import map_tissues
from ct_phase.recipe.rendering import Renderer
from ct_phase.recipe.slice_dataset import UNKNOWN_TISSUE, SliceDataset, SliceStack, Source, SourceKind
from ct_phase.recipe.validation import summarize_phases
from ct_phase.recipe.vessel_points import Mark, read_vessel_points, segment_vessels
from ct_phase.synthetic.phantom import Phantom
from ct_phase.synthetic.tissues import compute_enhancement_hu

ANNOTATIONS_DIRECTORY = ROOT / "train"


def build_venous_stack(patient="A"):
    """Return a phantom `SliceStack` that substitutes for a real venous scan."""
    *_, (source, hu, tissues) = generate_phantom_bodies(3)
    return SliceStack(
        Source(SourceKind.VOLUME, patient, "venous", 12.0, landmarks=source.landmarks),
        hu + compute_enhancement_hu("venous")[tissues],
        tissues,
    )


@pytest.fixture(scope="module")
def slice_dataset():
    return SliceDataset.from_stacks([build_venous_stack()])


def measure_organ_hu(slice_dataset, create_transform, label):
    rng, sampler = (
        np.random.default_rng(0),
        TransformSampler(slice_dataset, [SamplingRule(create_transform, lambda source: True, weight=1.0)]),
    )
    torch.manual_seed(0)
    renderer = Renderer(slice_dataset, PREPROCESSING, Pose(randomizes_orientation=True))
    samples = [sample for sample in (sampler.draw_sample(rng) for _ in range(40)) if sample.transform.label == label]
    rendered = [
        renderer.render_slices(sample.source_index, np.array([8, 13]), sample.transform, rng) for sample in samples
    ]
    hu, tissues = torch.cat([slices.hu for slices in rendered]), torch.cat([slices.tissues for slices in rendered])
    return {tissue: float(hu[tissues == tissue].median()) for tissue in (Tissue.AORTA, Tissue.LIVER, Tissue.CORTEX)}


def test_phase_transforms_produce_hu_of_their_label(slice_dataset):
    venous = measure_organ_hu(slice_dataset, phase_transforms.simulate_dose_change, "venous")
    assert (
        25 < measure_organ_hu(slice_dataset, phase_transforms.simulate_non_contrast, "non-contrast")[Tissue.AORTA] < 55
    )
    delayed = measure_organ_hu(slice_dataset, phase_transforms.simulate_delayed_from_venous, "delayed")
    assert 60 < delayed[Tissue.AORTA] < min(venous[Tissue.AORTA] - 35, delayed[Tissue.CORTEX] - 10)
    for create_transform in (phase_transforms.simulate_random_phase, phase_transforms.simulate_arterial_from_venous):
        arterial = measure_organ_hu(slice_dataset, create_transform, "arterial")
        assert arterial[Tissue.AORTA] > venous[Tissue.AORTA] + 40 and arterial[Tissue.LIVER] < venous[Tissue.LIVER] - 15


@pytest.mark.parametrize(
    "augmentation",
    [*AUGMENTATIONS[:-1], NarrowField(probability=1, radius=(0.5, 0.6))],
    ids=lambda augmentation: type(augmentation).__name__,
)
def test_augmentation_changes_slices_and_preserves_liver_hu(slice_dataset, augmentation):
    rng = np.random.default_rng(1)
    torch.manual_seed(1)
    original_hu, tissues = (
        torch.from_numpy(maps)[:, None]
        for maps in (slice_dataset.decode_hu(np.arange(10, 20)), slice_dataset.tissues[10:20])
    )
    slices = SliceTensors(original_hu.clone(), tissues, torch.ones_like(tissues).bool())
    augmentation.augment_slices(slices, rng)
    assert not slices.hu.equal(original_hu)
    assert abs((slices.hu - original_hu)[slices.tissues == Tissue.LIVER].median()) < 30


@pytest.mark.slow
def test_organ_stage_trains_encoder_to_segment_unseen_body(tmp_path):
    unseen_stack = build_venous_stack()
    slice_dataset = SliceDataset.from_stacks([*generate_phantom_bodies(2), unseen_stack._replace(labels=None)])
    torch.manual_seed(0)
    initial_encoder = CTOrganEncoder(CTOrganConfig(preprocessing=PREPROCESSING.to_dict()))

    def compute_liver_dice(encoder):
        map_tissues(slice_dataset, encoder)
        predicted_mask, true_mask = (
            slice_dataset.tissues[slice_dataset.get_slice_indices(2)] == Tissue.LIVER,
            unseen_stack.labels == Tissue.LIVER,
        )
        return 2 * (predicted_mask & true_mask).sum() / (predicted_mask.sum() + true_mask.sum())

    assert compute_liver_dice(initial_encoder) < 0.3
    recipe = Recipe(slices=1200, batch_slices=8)
    assert (
        compute_liver_dice(
            train_encoder(
                slice_dataset,
                initial_encoder,
                [ORGAN_STAGE._replace(slice_fraction=1.0)],
                recipe,
                tmp_path,
                Accelerator(),
            )
        )
        > 0.7
    )


def test_held_out_patient_is_excluded_from_training_dataset():
    slice_dataset = SliceDataset.from_stacks([build_venous_stack("A"), build_venous_stack("B")])
    assert {source.patient for source in build_training_dataset(slice_dataset, ["a"], Recipe(slices=1)).sources} == {
        "B",
        "",
    }


def test_each_fold_uses_threshold_fitted_on_other_folds():
    confident_results = [
        PhaseResult(f"a{index}", "venous", NO_SHIFT, [0.0, 0.01, 0.99, 0.0], needs_review=False) for index in range(10)
    ]
    uncertain_results = [
        PhaseResult(f"b{index}", "venous", NO_SHIFT, [0.0, 0.3, 0.7, 0.0], needs_review=False) for index in range(10)
    ]
    assert [fold["not_ok"] for fold in summarize_phases([confident_results, uncertain_results])["by_fold"]] == [0, 10]


def test_vessel_point_grows_only_within_its_vessel():
    hu, aorta_mask = Phantom().render_volume("arterial", np.zeros(1)), Phantom().render_slice(0, 256)[1] == Tissue.AORTA
    row, column = np.argwhere(aorta_mask).mean(0).round().astype(int)
    (labels,) = segment_vessels([Mark(0, "aorta", row, column)], hu.astype(np.float32), (1.5, 1.5))
    assert aorta_mask[labels == Tissue.AORTA].all() and (labels[aorta_mask] == Tissue.AORTA).mean() > 0.6
    assert (labels == UNKNOWN_TISSUE).mean() > 0.98


def test_levels_interpolate_landmarks_and_extrapolate_with_adult_proportions():
    levels = Landmarks(iliac_crest_mm=100, liver_dome_mm=200).interpolate_levels(np.array([0.0, 100, 150, 300]))
    assert levels.tolist() == [0.5, 1, 1.5, 2.5]


@pytest.mark.parametrize(
    ("read_annotations", "text"),
    [
        (read_vessel_points, "file,slice,vessel,row,column\na,1,aorta,2,3\na,1,kidney,2,3"),
        (read_landmarks, f"file,{','.join(Landmarks._fields)}\na,,1,,2,\nb,high,,,,"),
    ],
)
def test_invalid_annotation_error_names_row(tmp_path, read_annotations, text):
    (tmp_path / "annotations.csv").write_text(text)
    with pytest.raises(UsageError, match="row 3"):
        read_annotations(tmp_path / "annotations.csv")


def test_annotations_and_label_maps_match_real_scans(real_data):
    corpus = Corpus.from_path(real_data, ANNOTATIONS_DIRECTORY)
    assert len(corpus.landmarks) >= 49 and corpus.landmarks.keys() <= {scan.path.name for scan in corpus.volumes}
    assert corpus.vessel_points.keys() <= {scan.path.name for scan in corpus.volumes + corpus.single_slice_scans}
    (scan,) = (scan for scan in corpus.volumes if scan.patient == "amos_0001")
    hu = scan.open_scan().read()
    assert 35 < np.median(hu[corpus.read_label_map(scan).compute_tissues_with_ct(hu) == Tissue.LIVER]) < 70
    folds = corpus.split_patients(3, "HCC-TACE-Seg", seed=0)
    all_patients = {scan.patient for scan in corpus.volumes + corpus.non_torso_scans}
    assert sorted(patient for fold in folds for patient in fold) == sorted(all_patients)


def test_slice_cache_is_invalidated_by_changed_scan(tmp_path):
    manifest = write_manifest(tmp_path, patients=1, phases=["venous"])
    original_fingerprint = (
        Corpus.from_path(manifest, ANNOTATIONS_DIRECTORY).load_slice_dataset(tmp_path / "cache").compute_fingerprint()
    )
    assert (
        Corpus.from_path(manifest, ANNOTATIONS_DIRECTORY).load_slice_dataset(tmp_path / "cache").compute_fingerprint()
        == original_fingerprint
    )
    build_nifti(build_volume("arterial")).to_filename(next(tmp_path.glob("*.nii.gz")))
    assert (
        Corpus.from_path(manifest, ANNOTATIONS_DIRECTORY).load_slice_dataset(tmp_path / "cache").compute_fingerprint()
        != original_fingerprint
    )
