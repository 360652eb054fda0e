"""Hyperparameters of the recipe and the training stages of its encoder."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch
from accelerate import Accelerator

from ct_phase.models.anatomy import Tissue
from ct_phase.models.configuration_encoders import CTOrganConfig
from ct_phase.models.modeling_organs import CTOrganEncoder
from ct_phase.models.preprocessing import Preprocessing
from ct_phase.recipe.bodies import generate_phantom_bodies
from ct_phase.recipe.learner import SLICES_PER_BAG, Bags, LossWeights, SliceLearner
from ct_phase.recipe.non_torso import generate_non_torso_stacks
from ct_phase.recipe.phase_transforms import (
    FULL_SCAN_RULES,
    LABEL_MAP_RULES,
    VESSEL_POINT_RULES,
    SamplingRule,
    TransformSampler,
)
from ct_phase.recipe.posing import Pose
from ct_phase.recipe.pseudo_labels import map_tissues
from ct_phase.recipe.rendering import Renderer
from ct_phase.recipe.slice_dataset import SliceDataset
from ct_phase.training.loop import Schedule, fit_model
from ct_phase.utils.hashing import compute_digest
from ct_phase.utils.progress import iter_with_progress_log

MODEL_NAME = "ct-phase-small"
BACKBONE = "mobilenetv4_conv_small.e2400_r224_in1k"
PREPROCESSING = Preprocessing(
    # The windows start at -80 HU, where the single training slices are clipped, so the model cannot see that clipping.
    windows=((210, 580), (100, 200)),
    size=128,
    field_of_view_mm=420.0,
    field_in_radii=3.4,
    centre="body",
    clip_last=True,
    slice_step_mm=12.0,
    min_slices=16,
    max_slices=80,
)
FIRST_PASS_SLICE_COUNT = 10
HEAD_SCAN_COUNT = 6000


class TrainingStage(NamedTuple):
    """One schedule of the encoder's training. `name` is its checkpoint directory and is part of its seed."""

    name: str
    slice_fraction: float  # of `Recipe.slices`
    learning_rate: float
    sampling_rules: Sequence[SamplingRule] = (*FULL_SCAN_RULES, *VESSEL_POINT_RULES)
    loss_weights: LossWeights = LossWeights(
        phase_of_bag=0.4, phase_of_slice=0.2, tissues=2.0, level=1.2, portal_vein=3.0
    )
    pose: Pose = Pose(randomizes_orientation=False)  # a fixed left and right help to locate organs
    trims_vessels: bool = False


def _oversample_vessel_points(factor: int) -> tuple[SamplingRule, ...]:
    """Return the default sampling rules, with the weights of `VESSEL_POINT_RULES` multiplied by `factor`.

    Slices without vessel points have only the encoder's pseudo-labels, which are often wrong about the portal vein.
    """
    return (*FULL_SCAN_RULES, *(rule._replace(weight=factor * rule.weight) for rule in VESSEL_POINT_RULES))


ORGAN_STAGE = TrainingStage(
    "organs",
    slice_fraction=0.12,
    learning_rate=1e-2,
    sampling_rules=LABEL_MAP_RULES,
    loss_weights=LossWeights(phase_of_bag=0.1, phase_of_slice=0.0, tissues=2.0, level=0.5, portal_vein=3.0),
)
# The pseudo-labels of the real scans are recomputed before each of these stages.
ENCODER_STAGES = (
    TrainingStage("encoder-1", slice_fraction=0.16, learning_rate=7e-3, sampling_rules=_oversample_vessel_points(3)),
    TrainingStage("encoder-2", slice_fraction=0.2, learning_rate=6e-3),
    # The previous stages overweight the portal vein so that it is detected at all. This one shrinks it to true size.
    TrainingStage(
        "encoder-3",
        slice_fraction=0.42,
        learning_rate=5e-3,
        sampling_rules=_oversample_vessel_points(2),
        loss_weights=LossWeights(phase_of_bag=0.4, phase_of_slice=0.2, tissues=2.0, level=1.2, portal_vein=1.3),
        pose=Pose(randomizes_orientation=True),
        trims_vessels=True,
    ),
)


@dataclass(frozen=True)
class Recipe:
    """The training budget and batch size, both in slices, and the random seed."""

    slices: int = 100_000  # divided among the encoder stages; a lower value also reduces the counts of `scale_count`
    batch_slices: int = 20
    seed: int = 0

    def scale_count(self, count: int, minimum: int) -> int:
        """Scale `count` down in proportion if `slices` is below its default, and return at least `minimum`."""
        return max(count * min(self.slices, Recipe.slices) // Recipe.slices, minimum)


def create_imagenet_encoder(seed: int) -> CTOrganEncoder:
    """Create an encoder with an ImageNet-pretrained backbone and a decoder that is initialized from `seed`."""
    torch.manual_seed(seed)  # for the decoder
    encoder = CTOrganEncoder(CTOrganConfig(backbone=BACKBONE, preprocessing=PREPROCESSING.to_dict()), pretrained=True)
    # Without these initial values, a short run spends its first few hundred steps on increasing the logit scale.
    torch.nn.init.constant_(encoder.get_parameter(f"stages.{len(encoder.stages) - 1}.blend.1.weight"), 3.0)
    torch.nn.init.constant_(encoder.get_parameter("segment.bias")[Tissue.OTHER], 4.0)
    return encoder


def build_training_dataset(real_dataset: SliceDataset, without_patients: Iterable[str], recipe: Recipe) -> SliceDataset:
    """Return `real_dataset` minus `without_patients`, plus phantoms and synthetic non-torso stacks."""
    real_stacks = list(real_dataset.iter_stacks(without_patients))
    phantoms = generate_phantom_bodies(body_count=recipe.scale_count(16, minimum=2))
    non_torso_stacks = generate_non_torso_stacks(real_stacks, procedural_count=recipe.scale_count(90, minimum=9))
    return SliceDataset.from_stacks(
        [*real_stacks, *iter_with_progress_log(chain(phantoms, non_torso_stacks), "making phantoms")]
    )


def train_encoder(
    dataset: SliceDataset,
    initial_encoder: CTOrganEncoder,
    stages: Sequence[TrainingStage],
    recipe: Recipe,
    output_directory: Path,
    accelerator: Accelerator,
) -> CTOrganEncoder:
    """Train a copy of `initial_encoder` through `stages` and return it.

    Each stage writes its checkpoint under `output_directory`. The pseudo-labels of `dataset` are updated in place.
    """
    torch.manual_seed(recipe.seed)
    learner = SliceLearner(copy.deepcopy(initial_encoder), stages[0].loss_weights).to(accelerator.device)
    identity = compute_digest(dataset.compute_fingerprint(), recipe, initial_encoder.fingerprint())
    for stage in stages:
        if stage is not ORGAN_STAGE:
            map_tissues(dataset, learner.encoder, stage.trims_vessels)
        learner.weights = stage.loss_weights
        bag_count = max(round(recipe.slices * stage.slice_fraction) // SLICES_PER_BAG, 1)
        bags = Bags(
            TransformSampler(dataset, stage.sampling_rules),
            Renderer(dataset, initial_encoder.preprocessing, stage.pose),
            bag_count,
        )
        schedule = Schedule(
            epochs=1,
            batch_size=recipe.batch_slices // SLICES_PER_BAG,
            learning_rate=stage.learning_rate,
            warmup_epochs=0.05,
            cosine_decay=True,
            weight_decay=0.05,
            max_gradient_norm=3.0,
            seed=int(compute_digest(recipe.seed, stage.name), 16) % 2**31,
        )
        fit_model(learner, bags, schedule, output_directory / stage.name, accelerator, identity=identity)
    return learner.encoder
