"""The recipe's last stage: embed transformed scans with the frozen encoder, and train the head on them."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import Accelerator

from ct_phase.models.anatomy import Tissue
from ct_phase.models.configuration_phase import CTPhaseBertConfig
from ct_phase.models.modeling_bert import CTPhaseBertForSequenceClassification
from ct_phase.models.modeling_organs import CTOrganEncoder
from ct_phase.phases import ARTERIAL, NON_CONTRAST, VENOUS
from ct_phase.recipe.learner import CLASSES, sample_stratified_slices
from ct_phase.recipe.phase_transforms import HEAD_RULES, TransformSample, TransformSampler
from ct_phase.recipe.posing import Pose
from ct_phase.recipe.rendering import Renderer, apply_windows
from ct_phase.recipe.slice_dataset import ADULT_PIXEL_MM, ENHANCED, NON_TORSO, SliceDataset, SourceKind
from ct_phase.training.batching import pad_sequences
from ct_phase.training.loop import Schedule, fit_model
from ct_phase.utils.progress import iter_with_progress_log

SLICE_COUNT_RANGE = (7, 14)
PARTIAL_SCAN_PROBABILITY, PARTIAL_SCAN_FRACTION_RANGE = 0.4, (0.15, 0.8)  # the fraction of slices retained

_MIN_LIVER_AREA_MM2 = 7000


class EmbeddedScan(NamedTuple):
    """The class label and slice embeddings of one training scan."""

    label: str
    embeddings: np.ndarray  # (slices, features)
    intersects_liver: np.ndarray  # per slice


class ConcatenationRule(NamedTuple):
    """A rule that appends a `segment_label` segment of another scan to a `label` scan, which keeps its label."""

    label: str
    segment_label: str
    probability: float


# Acquisition takes time, so the ends of a scan may be in another phase. The phase at the liver determines the label.
CONCATENATION_RULES = (
    ConcatenationRule(ARTERIAL, segment_label=NON_CONTRAST, probability=0.15),  # where the bolus has not yet arrived
    ConcatenationRule(ARTERIAL, segment_label=VENOUS, probability=0.4),
    ConcatenationRule(VENOUS, segment_label=ARTERIAL, probability=0.15),
)
WHOLE_BODY_PROBABILITY = 0.15  # of appending non-torso segments, such as a head and legs


class ConcatenatedScans:
    """Scans extended with segments of other scans, so that the head learns how to weight conflicting slices."""

    lengths = None

    def __init__(self, scans: Sequence[EmbeddedScan]) -> None:
        self.scans = scans
        self._segments_by_label: dict[str, list[np.ndarray]] = {label: [] for label in CLASSES}
        for scan in scans:
            if not scan.intersects_liver.all():
                self._segments_by_label[scan.label].append(scan.embeddings[~scan.intersects_liver])

    def __len__(self) -> int:
        return len(self.scans)

    def load_batch(self, indices: Sequence[int], rng: np.random.Generator) -> dict[str, Any]:
        """Return padded embeddings, the attention mask and class indices for the scans at `indices`."""
        scans = [self.scans[index] for index in indices]
        embeddings, mask = pad_sequences([self._concatenate_segments(scan, rng) for scan in scans])
        labels = torch.tensor([CLASSES.index(scan.label) for scan in scans])
        return {"inputs_embeds": embeddings, "attention_mask": mask, "labels": labels}

    def _concatenate_segments(self, scan: EmbeddedScan, rng: np.random.Generator) -> np.ndarray:
        applicable_rules = [
            rule for rule in CONCATENATION_RULES if rule.label == scan.label and scan.intersects_liver.any()
        ]
        labels = [rule.segment_label for rule in applicable_rules if rng.random() < rule.probability]
        if len(scan.embeddings) >= SLICE_COUNT_RANGE[0] and rng.random() < WHOLE_BODY_PROBABILITY:
            labels += [NON_TORSO] * 3
        pools = [self._segments_by_label[label] for label in labels if self._segments_by_label[label]]
        return np.concatenate([scan.embeddings, *(pool[rng.integers(len(pool))] for pool in pools)])


def train_head(
    scans: Sequence[EmbeddedScan], encoder: CTOrganEncoder, seed: int, output_directory: Path, accelerator: Accelerator
) -> CTPhaseBertForSequenceClassification:
    """Train and return a classification head for the embeddings of `encoder`, checkpointing in `output_directory`."""
    torch.manual_seed(seed)
    config = CTPhaseBertConfig.from_preset(
        "small",
        embedding_size=encoder.embedding_size,
        detects_foreign_anatomy=True,
        reads_organs=True,
        encoder_fingerprint=encoder.fingerprint(),
    )
    head = CTPhaseBertForSequenceClassification(config)
    schedule = Schedule(
        epochs=10,
        batch_size=32,
        learning_rate=2e-3,
        warmup_epochs=0.5,
        cosine_decay=True,
        weight_decay=0.1,
        max_gradient_norm=1.0,
        seed=seed,
    )
    fit_model(
        head,
        ConcatenatedScans(scans),
        schedule,
        output_directory,
        accelerator,
        identity=config.encoder_fingerprint or "",
    )
    return head


def generate_embedded_scans(
    dataset: SliceDataset, encoder: CTOrganEncoder, scan_count: int, seed: int
) -> list[EmbeddedScan]:
    """Render and embed `scan_count` random training scans. Call `map_tissues` on `dataset` first."""
    return list(
        iter_with_progress_log(
            islice(_iter_embedded_scans(dataset, encoder.eval(), seed), scan_count), "embedding scans", scan_count
        )
    )


@torch.no_grad()
def _iter_embedded_scans(dataset: SliceDataset, encoder: CTOrganEncoder, seed: int) -> Iterator[EmbeddedScan]:
    """Yield random embedded scans indefinitely, skipping those with the label `ENHANCED`."""
    rng, sampler = np.random.default_rng(seed), TransformSampler(dataset, HEAD_RULES)
    torch.manual_seed(seed)
    renderer = Renderer(dataset, encoder.preprocessing, Pose(randomizes_orientation=True))
    intersects_liver = (dataset.tissues == Tissue.LIVER).sum((1, 2)) * ADULT_PIXEL_MM**2 > _MIN_LIVER_AREA_MM2
    while True:
        if (sample := sampler.draw_sample(rng)).transform.label != ENHANCED:
            slice_indices = _sample_inference_slices(sample, dataset, rng)
            pixel_values = apply_windows(
                renderer.render_slices(sample.source_index, slice_indices, sample.transform, rng).hu,
                encoder.preprocessing,
            )
            embeddings = encoder(pixel_values.to(encoder.device, memory_format=torch.channels_last)).pooler_output
            yield EmbeddedScan(sample.transform.label, embeddings.cpu().numpy(), intersects_liver[slice_indices])


def _sample_inference_slices(sample: TransformSample, dataset: SliceDataset, rng: np.random.Generator) -> np.ndarray:
    """Return slice indices that approximate those that inference selects from a complete or partial scan."""
    slice_indices = sample.slice_indices
    if (
        dataset.sources[sample.source_index].kind in (SourceKind.VOLUME, SourceKind.BODY)
        and rng.random() < PARTIAL_SCAN_PROBABILITY
    ):
        length = min(
            max(round(len(slice_indices) * rng.uniform(*PARTIAL_SCAN_FRACTION_RANGE)), SLICE_COUNT_RANGE[0]),
            len(slice_indices),
        )
        start = rng.integers(len(slice_indices) - length + 1)
        slice_indices = slice_indices[start : start + length]
    return sample_stratified_slices(slice_indices, min(int(rng.integers(*SLICE_COUNT_RANGE)), len(slice_indices)), rng)
