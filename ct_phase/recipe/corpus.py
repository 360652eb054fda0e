"""The recipe's training data and the assignment of its patients to folds."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ct_phase.data.folds import assign_folds
from ct_phase.data.manifests import LabeledScan, read_manifest
from ct_phase.errors import UsageError
from ct_phase.filesystem.walking import hash_file_versions
from ct_phase.phases import PHASES
from ct_phase.recipe.bodies import create_body_from_label_map
from ct_phase.recipe.label_maps import LabelMap, LabelMapFile, list_label_maps
from ct_phase.recipe.landmarks import Landmarks, read_landmarks
from ct_phase.recipe.slice_dataset import CANVAS, ENHANCED, SliceDataset, SliceStack, Source, SourceKind
from ct_phase.recipe.vessel_points import Mark, interpolate_vessel_points, read_vessel_points, segment_vessels
from ct_phase.utils.csv_tables import normalize_patient_id
from ct_phase.utils.hashing import compute_digest
from ct_phase.utils.progress import iter_with_progress_log


@dataclass(frozen=True)
class Corpus:
    """Training scans and their annotations. `landmarks` and `vessel_points` are keyed by a scan's base name."""

    volumes: list[LabeledScan]
    single_slice_scans: list[LabeledScan]
    non_torso_scans: list[LabeledScan]
    label_maps: list[LabelMapFile]
    landmarks: dict[str, Landmarks]
    vessel_points: dict[str, list[Mark]]

    @classmethod
    def from_path(cls, data_path: Path, annotations_directory: Path) -> "Corpus":
        """Load a corpus from `data_path`, and landmarks.csv and marks.csv from `annotations_directory`.

        `data_path` is a manifest, or a directory with labels.csv and optionally slices.csv, unlabelled.csv and
        anatomy/. Raises UsageError if a volume's phase is not in `PHASES`.
        """
        landmarks, vessel_points = (
            read_landmarks(annotations_directory / "landmarks.csv"),
            read_vessel_points(annotations_directory / "marks.csv"),
        )
        if not data_path.is_dir():
            return cls(read_manifest(data_path), [], [], [], landmarks, vessel_points)
        slices_path, unlabeled_path, anatomy_directory = (
            data_path / "slices.csv",
            data_path / "unlabelled.csv",
            data_path / "anatomy",
        )
        unlabeled_scans = read_manifest(unlabeled_path, ("", "unsure")) if unlabeled_path.exists() else []
        return cls(
            read_manifest(data_path / "labels.csv"),
            read_manifest(slices_path, (ENHANCED,)) if slices_path.exists() else [],
            [scan for scan in unlabeled_scans if scan.cells.get("region") == "other"],
            list_label_maps(anatomy_directory) if anatomy_directory.is_dir() else [],
            landmarks,
            vessel_points,
        )

    def __post_init__(self) -> None:
        if unsupported_phases := {scan.phase for scan in self.volumes} - set(PHASES):
            raise UsageError(
                f"phase {unsupported_phases.pop()!r} is unsupported: this recipe accepts {', '.join(PHASES)}; "
                "use train_phase.py for other labels"
            )

    def load_slice_dataset(self, cache_directory: Path) -> SliceDataset:
        """Return all slices of the corpus, cached in `cache_directory` until a file or an annotation changes."""
        scans = [*self.volumes, *self.single_slice_scans, *self.non_torso_scans]
        file_versions_hash = hash_file_versions([scan.path for scan in scans] + [file.path for file in self.label_maps])
        cache_key = compute_digest(
            [(scan.id, scan.cells, self.get_landmarks(scan), self.get_vessel_points(scan)) for scan in scans],
            file_versions_hash,
        )
        if not (path := cache_directory / f"slices-{cache_key}.npz").exists():
            SliceDataset.from_stacks(iter_with_progress_log(self._iter_stacks(), "reading scans")).save_to_file(path)
        return SliceDataset.from_file(path)

    def get_landmarks(self, scan: LabeledScan) -> Landmarks:
        """Return the landmarks of `scan`; every field is None if it has no annotation."""
        return self.landmarks.get(scan.path.name, Landmarks())

    def get_vessel_points(self, scan: LabeledScan) -> list[Mark]:
        return self.vessel_points.get(scan.path.name, [])

    def read_label_map(self, scan: LabeledScan) -> LabelMap | None:
        """Read the label map whose CT volume is `scan`, or return None if there is none."""
        return next((file.read_label_map() for file in self.label_maps if file.ct_path == scan.path.resolve()), None)

    def _iter_stacks(self) -> Iterator[SliceStack]:
        for scans, kind in (
            (self.volumes, SourceKind.VOLUME),
            (self.single_slice_scans, SourceKind.SINGLE_SLICES),
            (self.non_torso_scans, SourceKind.NON_TORSO),
        ):
            yield from (self._build_stack(scan, kind) for scan in scans)
        for file in self.label_maps:
            # The body outline cannot be derived from a label map without a skeleton.
            if file.ct_path is None and (label_map := file.read_label_map()).has_skeleton:
                yield create_body_from_label_map(label_map, patient=file.path.name.split(".")[0])

    def _build_stack(self, labeled_scan: LabeledScan, kind: SourceKind) -> SliceStack:
        scan, label_map, vessel_points = (
            labeled_scan.open_scan(),
            self.read_label_map(labeled_scan),
            self.get_vessel_points(labeled_scan),
        )
        slice_indices = (
            range(len(scan)) if kind is SourceKind.SINGLE_SLICES else CANVAS.choose_slices(scan.positions_mm)
        )
        min_hu, max_hu = labeled_scan.cells.get("hu_min"), labeled_scan.cells.get("hu_max")
        source = Source(
            kind,
            labeled_scan.patient,
            labeled_scan.phase,
            step_mm=scan.coverage_mm / len(slice_indices),
            clipped_hu=(float(min_hu), float(max_hu)) if min_hu and max_hu else None,
            landmarks=self.get_landmarks(labeled_scan),
            has_label_map=label_map is not None,
            has_vessel_points=bool(vessel_points),
        )
        labels = None
        if label_map:
            labels = label_map.compute_tissues_with_ct(scan.read())[slice_indices]
        elif vessel_points:
            vessel_points = (
                vessel_points if kind is SourceKind.SINGLE_SLICES else list(interpolate_vessel_points(vessel_points))
            )
            labels = segment_vessels(vessel_points, scan.read(), scan.pixel_spacing_mm)[slice_indices]
        return SliceStack.from_slices(source, scan.read(slice_indices), scan.pixel_spacing_mm, labels)

    def describe_training_data(self, without_patients: Sequence[str]) -> dict[str, Any]:
        """Return the model card's training data counts, excluding `without_patients`, and all source collections."""
        excluded_patients = {normalize_patient_id(patient) for patient in without_patients}
        volumes, single_slice_scans, non_torso_scans = (
            [scan for scan in scans if normalize_patient_id(scan.patient) not in excluded_patients]
            for scans in (self.volumes, self.single_slice_scans, self.non_torso_scans)
        )
        patients = defaultdict(set)
        for scan in (*self.volumes, *self.single_slice_scans, *self.non_torso_scans):
            patients[scan.cells.get("collection", ""), scan.cells.get("licence", "")].add(scan.patient)
        return {
            "volumes": dict(Counter(scan.phase for scan in volumes)),
            "volume_patients": len({scan.patient for scan in volumes}),
            "loose_patients": len({scan.patient for scan in single_slice_scans}),
            "heads_and_limbs": len(non_torso_scans),
            "label_maps": len(self.label_maps),
            "collections": [
                [*source, len(patient_ids)] for source, patient_ids in sorted(patients.items()) if source[0]
            ],
        }

    def split_patients(self, fold_count: int, hospital: str | None, seed: int) -> list[list[str]]:
        """Return the patient IDs of each of `fold_count` folds.

        If `hospital` is set, the first fold holds every patient with that `collection`. Raises UsageError if no volume
        has it.
        """
        hospital_patients = {
            scan.patient for scan in self.volumes if hospital and scan.cells.get("collection") == hospital
        }
        if hospital and not hospital_patients:
            raise UsageError(f"--hospital {hospital!r} matches no value in the manifest's collection column")
        remaining_scans = [scan for scan in self.volumes if scan.patient not in hospital_patients]
        folds = [sorted(hospital_patients)] if hospital_patients else []
        folds += _group_patients_by_fold(remaining_scans, fold_count - len(folds), seed)
        labeled_patients = {scan.patient for scan in self.volumes}
        for index, patient in enumerate(
            dict.fromkeys(scan.patient for scan in self.non_torso_scans if scan.patient not in labeled_patients)
        ):
            folds[index % fold_count].append(patient)
        return folds


def _group_patients_by_fold(scans: Sequence[LabeledScan], fold_count: int, seed: int) -> list[list[str]]:
    patients = np.array([scan.patient for scan in scans])
    fold_indices = assign_folds([scan.phase for scan in scans], patients.tolist(), fold_count, seed)
    return [sorted(set(patients[fold_indices == fold].tolist())) for fold in range(fold_count)]
