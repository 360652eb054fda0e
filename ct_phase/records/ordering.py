"""Sorts a study into hanging order, and selects the best volume of a phase. Both use only the records."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ct_phase.errors import UsageError
from ct_phase.findings import WarningCode
from ct_phase.organs import REGIONS
from ct_phase.phases import READING_ORDER, parse_phase
from ct_phase.records.matching import get_item_key
from ct_phase.records.migrations import migrate_record
from ct_phase.records.record import OK, REVIEW, Record

ANATOMY_NAMES = ("liver", *REGIONS)
MIN_COVERAGE_FRACTION = 0.9  # volumes with this fraction of the longest coverage count as equally complete


class _PreferenceKey(NamedTuple):
    """Sort key of a volume; the smallest key is the best."""

    resliced: bool
    slice_spacing_mm: float
    uncertainty: float
    id: str


def hanging_order(records: Iterable[Mapping[str, Any]]) -> list[list[Record]]:
    """Return one list per study, ordered non-contrast, arterial, venous, delayed, then records that are not `ok`."""
    studies = defaultdict(list)
    for record in map(migrate_record, records):
        studies[record["study"]].append(record)
    return [sorted(study, key=_get_hanging_sort_key) for study in studies.values()]


def best_volumes(records: Iterable[Mapping[str, Any]], phase: str, covers: str | Sequence[str] = ()) -> list[Record]:
    """Return the best `ok` volume of `phase` in each study that has one.

    `covers` names required anatomy: the liver or regions. Volumes are ranked by anatomy first: the whole liver, then
    the most regions. Among those that are at least 90% as long as the longest, an axial volume precedes a reformat;
    then the thinnest slices and the highest score decide.
    """
    requested_phase, anatomy = require_phase(phase), parse_anatomy(covers)
    candidates_by_study: dict[tuple, list[Record]] = defaultdict(list)
    for study in hanging_order(records):
        for record in study:
            if (
                record["status"] == OK
                and record["label"] == requested_phase
                and not find_missing_anatomy(record, anatomy)
            ):
                candidates_by_study[get_patient_study_key(record)].append(record)
    return [_select_best_volume(volumes) for volumes in candidates_by_study.values()]


def get_patient_study_key(record: Record) -> tuple[str | None, ...]:
    """Return a key that is equal only for volumes known to belong to one study of one patient.

    A common directory is no evidence of that, so each item without a study UID gets a separate key.
    """
    if record["study_uid"]:
        return record["study"], record.patient_key
    return (get_item_key(record["id"]),)


def find_missing_anatomy(record: Record, anatomy: Sequence[str]) -> list[str]:
    """Return the entries of `anatomy` that `record` is not known to cover. "liver" requires the whole liver."""
    covered = [*(record["regions"] or []), *["liver"] * (record["liver_coverage"] == "whole")]
    return [part for part in anatomy if part not in covered]


def require_phase(text: str) -> str:
    """Return the phase that `text` names, or raise UsageError."""
    if (phase := parse_phase(text)) is None:
        raise UsageError(f"unknown phase {text!r}; the phases are {', '.join(READING_ORDER)}")
    return phase


def parse_phases(names: str | Sequence[str]) -> list[str]:
    """Return the distinct phases in `names`, each of which may join several with commas."""
    texts = [names] if isinstance(names, str) else names
    return list(dict.fromkeys(require_phase(part) for text in texts for part in text.split(",")))


def parse_anatomy(names: str | Sequence[str]) -> list[str]:
    """Return the entries of `names`, split at commas. Raises UsageError for one that is not in `ANATOMY_NAMES`."""
    texts = [names] if isinstance(names, str) else names
    parts = [part.strip().lower() for text in texts for part in text.split(",")]
    if unknown := [part for part in parts if part not in ANATOMY_NAMES]:
        raise UsageError(f"unknown anatomy {unknown[0]!r} to cover; the choices are {', '.join(ANATOMY_NAMES)}")
    return parts


def get_hanging_rank(record: Record) -> int:
    """Return the 0-based rank of `record` in hanging order: phases, other labels, `review`, then other statuses."""
    if record["status"] != OK:
        return len(READING_ORDER) + (1 if record["status"] == REVIEW else 2)
    return READING_ORDER.index(record["label"]) if record["label"] in READING_ORDER else len(READING_ORDER)


def _get_hanging_sort_key(record: Record) -> tuple[int, int, int]:
    return get_hanging_rank(record), record["series_number"] or 0, record["part"] or 0


def _select_best_volume(volumes: list[Record]) -> Record:
    max_anatomy_rank = max(map(_get_anatomy_rank, volumes))
    volumes = [record for record in volumes if _get_anatomy_rank(record) == max_anatomy_rank]
    min_coverage_mm = MIN_COVERAGE_FRACTION * max(map(_get_coverage_mm, volumes))
    return min((record for record in volumes if _get_coverage_mm(record) >= min_coverage_mm), key=_build_preference_key)


def _get_anatomy_rank(record: Record) -> tuple[bool, int]:
    return record["liver_coverage"] == "whole", len(record["regions"] or [])


def _get_coverage_mm(record: Record) -> float:
    return record["coverage_mm"] or 0.0


def _build_preference_key(record: Record) -> _PreferenceKey:
    return _PreferenceKey(
        resliced=WarningCode.RESLICED in record["codes"],
        slice_spacing_mm=round(record["slice_spacing_mm"] or 0.0, 1),
        uncertainty=1 - (record["score"] or 0.0),
        id=record["id"],
    )
