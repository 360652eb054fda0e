"""In-memory storage of all training slices at a common scale, in one byte per pixel, with tissue labels."""

import json
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from ct_phase.models.anatomy import Tissue
from ct_phase.models.preprocessing import Preprocessing
from ct_phase.recipe.landmarks import Landmarks
from ct_phase.utils.atomic import replace_atomically
from ct_phase.utils.csv_tables import normalize_patient_id
from ct_phase.utils.hashing import compute_digest

FLOOR_HU, STEP_HU = -100.0, 3.0
# Larger and finer than the model's input, to allow for translation and zoom.
CANVAS = Preprocessing(
    size=176,
    field_of_view_mm=512.0,
    field_in_radii=4.15,
    centre="body",
    clip_last=True,
    slice_step_mm=5.0,
    min_slices=8,
    max_slices=160,
)
ADULT_PIXEL_MM = 2.2  # canvas pixel size for an adult; it scales with the body size

ENHANCED = "enhanced"  # contrast was given, but the phase is not labeled
NON_TORSO = "foreign anatomy"
UNKNOWN_TISSUE = 255  # the label of a pixel without an annotation


class SourceKind(StrEnum):
    """The origin of a stack of training slices."""

    VOLUME = "volume"
    SINGLE_SLICES = "loose slices"
    BODY = "synthetic body"  # unenhanced, so that any phase can be simulated
    NON_TORSO = NON_TORSO


class Source(NamedTuple):
    """Metadata of one stack of training slices. `step_mm` is the distance between its slices."""

    kind: SourceKind
    patient: str = ""  # empty for a procedural source
    phase: str = ""
    step_mm: float = 5.0
    clipped_hu: tuple[float, float] | None = None  # the HU range of slices that were stored as clipped images
    landmarks: Landmarks = Landmarks()
    has_label_map: bool = False
    has_vessel_points: bool = False

    @property
    def is_contiguous(self) -> bool:
        """Whether adjacent slices show nearly the same anatomy."""
        return self.kind is SourceKind.VOLUME and self.step_mm < 7


class SliceStack(NamedTuple):
    """The slices of one source, resampled to `CANVAS`."""

    source: Source
    hu: np.ndarray  # (slices, size, size), on the canvas
    labels: np.ndarray | None = None  # each pixel's `Tissue`, or UNKNOWN_TISSUE

    @classmethod
    def from_slices(
        cls, source: Source, hu: np.ndarray, spacing_mm: tuple[float, float], labels: np.ndarray | None = None
    ) -> "SliceStack":
        """Resample `hu` and `labels`, of shape (slices, rows, columns) and pixel `spacing_mm`, to `CANVAS`."""
        grids = [CANVAS.grid(image, spacing_mm) for image in hu]
        canvases = np.stack([CANVAS.resample_to_grid(image, *grid) for image, grid in zip(hu, grids, strict=True)])
        if labels is None:
            return cls(source, canvases)
        offsets = np.arange(CANVAS.size) - (CANVAS.size - 1) / 2
        coordinate_grids = (
            np.meshgrid(*(axis.center + axis.step * offsets for axis in grid), indexing="ij") for grid in grids
        )
        maps = [
            ndimage.map_coordinates(plane, coordinates, order=0)
            for plane, coordinates in zip(labels, coordinate_grids, strict=True)
        ]
        return cls(source, canvases, np.stack(maps))


@dataclass
class SliceDataset:
    """The slices of all sources, concatenated and quantized to steps of `STEP_HU` above `FLOOR_HU`."""

    sources: list[Source]
    start_indices: np.ndarray  # the index of each source's first slice, then the total slice count
    pixels: np.ndarray  # uint8; see `decode_hu`
    labels: np.ndarray  # tissues from label maps and vessel points

    def __post_init__(self) -> None:
        # `map_tissues` updates these arrays where `labels` is UNKNOWN_TISSUE.
        self.is_confident = self.labels != UNKNOWN_TISSUE
        self.tissues = self.labels * self.is_confident

    @classmethod
    def from_stacks(cls, stacks: Iterable[SliceStack]) -> "SliceDataset":
        sources, pixels, labels = [], [], []
        for stack in stacks:
            sources.append(stack.source)
            pixels.append(np.clip((stack.hu - FLOOR_HU) / STEP_HU, 0, 255).round().astype(np.uint8))
            labels.append(np.full_like(pixels[-1], UNKNOWN_TISSUE) if stack.labels is None else stack.labels)
        return cls(sources, np.cumsum([0, *map(len, pixels)]), np.concatenate(pixels), np.concatenate(labels))

    def compute_fingerprint(self) -> str:
        """Return a digest of the sources, pixels and labels. Pseudo-labels do not affect it."""
        return compute_digest(json.dumps(self.sources), zlib.crc32(self.pixels.data), zlib.crc32(self.labels.data))

    def get_slice_indices(self, source_index: int) -> np.ndarray:
        """Return the dataset indices of all slices of a source."""
        return np.arange(self.start_indices[source_index], self.start_indices[source_index + 1])

    def find_labeled_slices(self, source_index: int, label: Tissue) -> np.ndarray:
        """Return the dataset indices of the source's slices whose `labels` contain `label`."""
        slice_indices = self.get_slice_indices(source_index)
        return slice_indices[(self.labels[slice_indices] == label).any((1, 2))]

    def compute_heights_mm(self, source_index: int, slice_indices: np.ndarray) -> np.ndarray:
        """Return the height of each of `slice_indices` above the source's first slice."""
        return (slice_indices - self.start_indices[source_index]) * self.sources[source_index].step_mm

    def decode_hu(self, slice_indices: np.ndarray) -> np.ndarray:
        """Return the slices at `slice_indices` as float32 HU."""
        return FLOOR_HU + STEP_HU * self.pixels[slice_indices].astype(np.float32)

    def iter_stacks(self, without_patients: Iterable[str] = ()) -> Iterator[SliceStack]:
        """Yield the stack of each source whose patient is not in `without_patients`."""
        excluded_patients = {normalize_patient_id(patient) for patient in without_patients}
        for index, source in enumerate(self.sources):
            if normalize_patient_id(source.patient) not in excluded_patients:
                slice_indices = self.get_slice_indices(index)
                yield SliceStack(source, self.decode_hu(slice_indices), self.labels[slice_indices])

    def save_to_file(self, path: Path) -> None:
        """Write the dataset atomically to the .npz file `path`, without pseudo-labels."""
        with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            sources = json.dumps(self.sources)
            np.savez_compressed(
                file, sources=sources, starts=self.start_indices, pixels=self.pixels, labels=self.labels
            )

    @classmethod
    def from_file(cls, path: Path) -> "SliceDataset":
        """Load a dataset that `save_to_file` wrote."""
        with np.load(path) as stored:
            sources = [Source(*fields) for fields in json.loads(str(stored["sources"]))]
            sources = [
                source._replace(kind=SourceKind(source.kind), landmarks=Landmarks(*source.landmarks))
                for source in sources
            ]
            return cls(sources, stored["starts"], stored["pixels"], stored["labels"])
