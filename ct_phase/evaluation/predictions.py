"""Reading and writing of predictions files, and joining of `predict` results with their true labels."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ct_phase.data.downloads import read_labeled_scans
from ct_phase.data.manifests import LabeledScan
from ct_phase.errors import UsageError
from ct_phase.evaluation.schema import Outcome
from ct_phase.phases import parse_phase, sort_phase_labels
from ct_phase.records.record import OK
from ct_phase.results.reader import detect_result_format, read_results
from ct_phase.results.serializers import SCORE_PREFIX
from ct_phase.utils.csv_tables import (
    Row,
    escape_cell,
    format_csv_header,
    format_csv_row,
    normalize_column_name,
    normalize_patient_id,
    parse_numeric_cell,
    read_rows,
    reject_invalid_rows,
    unescape_cell,
)

PREDICTIONS_FILE, HISTORY_FILE = "predictions.csv", "history.json"
GEOMETRY_COLUMNS = ("n_slices", "slice_spacing_mm", "pixel_spacing_mm")


@dataclass
class Predictions:
    """One model's scores on one set of scans. Only scans that have a prediction are in the arrays."""

    name: str
    labels: list[str]
    ids: list[str]
    locations: list[str]  # human-readable source of each scan
    patients: np.ndarray
    true_indices: np.ndarray  # indices into `labels`
    scores: np.ndarray  # (scans, labels)
    folds: np.ndarray | None
    geometry: dict[str, list[float]]
    label_mapping: dict[str, str]  # true phases that were renamed to one of the model's labels
    status_counts: dict[str, int] | None = None  # of all labeled scans; only for `predict` results
    is_accepted: list[bool] | None = None  # whether each status is `ok`; only for `predict` results
    history: dict[str, Any] = field(default_factory=dict)

    @property
    def predicted_indices(self) -> np.ndarray:
        """The index into `labels` of each scan's top score."""
        return self.scores.argmax(1)

    def list_outcomes(self) -> list[Outcome]:
        return [
            Outcome(
                phase=self.labels[self.true_indices[scan_index]],
                predicted_label=self.labels[predicted_index],
                is_accepted=self.is_accepted[scan_index] if self.is_accepted else None,
                fold=None if self.folds is None else str(self.folds[scan_index]),
            )
            for scan_index, predicted_index in enumerate(self.predicted_indices)
        ]


def write_predictions(
    path: Path, scan_metadata: Sequence[dict[str, Any]], labels: Sequence[str], scores: np.ndarray
) -> None:
    """Write a CSV file with one row per scan: its metadata, then a `score_<label>` column for each of `labels`."""
    header = format_csv_header([*scan_metadata[0], *(SCORE_PREFIX + label for label in labels)])
    lines = (
        format_csv_row([*map(escape_cell, scan.values()), *row])
        for scan, row in zip(scan_metadata, scores.round(6).tolist(), strict=True)
    )
    path.write_text(header + "".join(lines), encoding="utf-8")


def parse_mapping(pairs: Iterable[str]) -> dict[str, str]:
    """Parse `--map` values of the form TRUE=MODEL into a dict from true phase to model label."""
    mapping = {}
    for pair in pairs:
        true_phase, _, model_label = pair.partition("=")
        if not (true_phase and model_label):
            raise UsageError(f"--map takes TRUE=MODEL, such as delayed=other; got {pair!r}")
        mapping[_normalize_label(true_phase)] = _normalize_label(model_label)
    return mapping


def check_labels(phases: set[str], labels: Sequence[str], mapping: dict[str, str], model_name: str) -> None:
    """Raise `UsageError` if any of `phases` is neither in `labels` nor mapped to one of them by `mapping`."""
    if unknown_phases := sorted(phase for phase in phases if phase not in labels and mapping.get(phase) not in labels):
        raise UsageError(
            f"{model_name} has no class {unknown_phases[0]!r}: its classes are {', '.join(labels)}. "
            f"Map it to one of them with --map {unknown_phases[0]}=CLASS"
        )


def read_predictions(
    files: Sequence[Path], labels: Path | None = None, mapping: dict[str, str] | None = None
) -> list[Predictions]:
    """Read each of `files`: a predictions file, or the output of `predict`.

    `labels` is a manifest or a dataset download, and is required only for the output of `predict`. `mapping` maps true
    phases to model labels.
    """
    scans = read_labeled_scans(labels, check_files=False) if labels else None
    names = [file.resolve().parent.name if file.name == PREDICTIONS_FILE else file.stem for file in files]
    if len(set(names)) < len(names):
        names = [f"{name} ({index})" for index, name in enumerate(names, 1)]
    return [_read_predictions_file(file, name, scans, mapping or {}) for file, name in zip(files, names, strict=True)]


def _read_predictions_file(
    file: Path, name: str, scans: list[LabeledScan] | None, mapping: dict[str, str]
) -> Predictions:
    rows = _read_jsonl_rows(file) if detect_result_format(file) == "jsonl" else read_rows(file, ("id",))
    rows = [Row(line_number, {key: unescape_cell(cell) for key, cell in cells.items()}) for line_number, cells in rows]
    score_columns = {
        _normalize_label(key.removeprefix(SCORE_PREFIX)): key
        for row in rows
        for key in row.cells
        if key.startswith(SCORE_PREFIX)
    }
    if len(score_columns) < 2:
        raise UsageError(f"{file} needs a column score_<label> for each class, and has {len(score_columns)}")
    status_counts = None
    if {"status", "source", "model"} <= rows[0].cells.keys() and (scans or "phase" not in rows[0].cells):
        if scans is None:
            raise UsageError(f"{file} is the output of predict; give the true phases with --labels MANIFEST")
        rows, status_counts = _join_true_labels(rows, scans, file)
    elif missing_columns := [column for column in ("patient", "phase") if column not in rows[0].cells]:
        raise UsageError(f"{file} needs the column {missing_columns[0]}")

    labels = sort_phase_labels(set(score_columns))
    scores = _parse_scores(rows, [score_columns[label] for label in labels], file)
    phases = [_normalize_label(row.cells["phase"]) for row in rows]
    check_labels(set(phases), labels, mapping, f"{file}")
    applied_mapping = {phase: mapping[phase] for phase in sorted(set(phases)) if mapping.get(phase) in labels}
    true_indices = np.array([labels.index(applied_mapping.get(phase, phase)) for phase in phases])
    history_path = file.with_name(HISTORY_FILE)
    return Predictions(
        name,
        labels,
        ids=[row.cells["id"] for row in rows],
        locations=[_format_location(row.cells) for row in rows],
        patients=np.array([normalize_patient_id(row.cells["patient"]) for row in rows]),
        true_indices=true_indices,
        scores=scores,
        folds=np.array([row.cells["fold"] for row in rows]) if rows[0].cells.get("fold") else None,
        geometry={
            key: [_parse_float(row.cells[key]) for row in rows if row.cells.get(key)] for key in GEOMETRY_COLUMNS
        },
        label_mapping=applied_mapping,
        status_counts=status_counts,
        is_accepted=[row.cells["status"] == OK for row in rows] if status_counts else None,
        history=json.loads(history_path.read_text()) if file.name == PREDICTIONS_FILE and history_path.exists() else {},
    )


def _format_location(cells: dict[str, str]) -> str:
    """Return the scan's path, series and part, or its patient and id for a published table, which has no paths."""
    if not cells.get("source"):
        return f"{cells['patient']}, {cells['id']}"
    series = f", series {cells['series_uid']}" if cells.get("series_uid") else ""
    part = f", part {cells['part']}" if cells.get("part", "") not in ("", "1") else ""
    return cells["source"] + series + part


def _parse_scores(rows: list[Row], columns: list[str], file: Path) -> np.ndarray:
    """Return the scores (rows, columns). Raises `UsageError` for invalid scores, empty cells or duplicate ids."""
    scores = np.array([[_parse_float(row.cells[column]) for column in columns] for row in rows])
    required_columns = ["id", "patient", "phase", *["fold"] * any(row.cells.get("fold") for row in rows)]
    row_errors = []
    first_line_by_id: dict[str, int] = {}
    for (line_number, cells), values in zip(rows, scores, strict=True):
        if not ((values >= 0) & (values <= 1)).all():
            row_errors.append(
                (line_number, f"scores must be numbers from 0 to 1; got {[cells[column] for column in columns]}")
            )
        elif empty_columns := [key for key in required_columns if not cells[key]]:
            row_errors.append((line_number, f"{empty_columns[0]} is empty"))
        elif first_line_by_id.setdefault(cells["id"], line_number) != line_number:
            row_errors.append((line_number, f"its id duplicates that of row {first_line_by_id[cells['id']]}"))
    reject_invalid_rows(file, row_errors)
    return scores


def _join_true_labels(rows: list[Row], scans: list[LabeledScan], file: Path) -> tuple[list[Row], dict[str, int]]:
    """Return the rows of the `scans` that have a prediction, with true labels, and the status counts of all `scans`."""
    rows_by_path = defaultdict(list)
    # After an interrupted rerun, the last row of an id wins.
    for row in {row.cells["id"]: row for row in rows}.values():
        source = Path(os.path.realpath(row.cells["source"]))
        for path in (source, *source.parents):
            rows_by_path[path].append(row)
    joined, status_counts = [], Counter[str]()
    for scan in scans:
        candidate_rows = rows_by_path.get(Path(os.path.realpath(scan.path)), [])
        volumes = [
            r
            for r in candidate_rows
            if r.cells["part"] and scan.matches_volume(r.cells["series_uid"] or None, int(r.cells["part"]))
        ]
        if len(volumes) != 1:
            status_counts[
                "ambiguous" if volumes else candidate_rows[0].cells["status"] if candidate_rows else "missing"
            ] += 1
            continue
        line_number, cells = volumes[0]
        status_counts[cells["status"]] += 1
        if cells["label"]:
            joined.append(Row(line_number, cells | {"id": scan.id, "patient": scan.patient, "phase": scan.phase}))
    if not joined:
        raise UsageError(
            f"no prediction in {file} matches a scan in the manifest. Run this from the directory in which "
            "predict ran, and give the columns series_uid and part where a path contains several volumes"
        )
    return joined, dict(status_counts)


def _read_jsonl_rows(file: Path) -> list[Row]:
    rows = []
    for line_number, record in enumerate(read_results(file), 1):
        scores = {
            normalize_column_name(SCORE_PREFIX + label): score for label, score in (record["scores"] or {}).items()
        }
        rows.append(
            Row(line_number, {key: "" if value is None else str(value) for key, value in (record | scores).items()})
        )
    return rows


def _normalize_label(text: str) -> str:
    return parse_phase(text) or normalize_column_name(text)


def _parse_float(text: str) -> float:
    """Parse `text` as a float, or return NaN if it is not numeric."""
    try:
        return parse_numeric_cell(text)
    except ValueError:
        return float("nan")
