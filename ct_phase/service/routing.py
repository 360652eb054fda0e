"""Plans the routing and retention of a study's instances. Planning is pure: no disk, clock, log or metric access.

An instance is forwarded only as part of a volume whose classification included it, and is then kept for a retention
time. A series that receives more instances during that time is classified again in full, so each of its instances
reaches every destination that the complete series matches, regardless of arrival order and pauses.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from typing import NamedTuple

from ct_phase.findings import ReviewCode, SkipCode, WarningCode
from ct_phase.records.record import OK, REVIEW, SKIPPED, Record
from ct_phase.service.instances import get_sequence_number
from ct_phase.service.peers import Destination
from ct_phase.service.rewriting import NewSeries
from ct_phase.service.rules import Rule
from ct_phase.service.study_state import SeriesState, StudyState, Volume
from ct_phase.utils.hashing import compute_digest

MIN_COMPLETE_COVERAGE_MM = 160.0  # few complete scans of a torso are shorter

_FRAGMENT_CODES = {SkipCode.TOO_FEW_SLICES, ReviewCode.SHORT_COVERAGE}


class Retention(StrEnum):
    """The reason why a file is retained in the spool. Only `DECIDED` files may be evicted."""

    WAITING = auto()  # its series, or a competing series, appears incomplete
    UNREADABLE = auto()  # possibly a fault of the service, so it never expires and is retried at each start
    UNDECIDED = auto()  # an operator or additional slices may still cause it to be forwarded
    DECIDED = auto()


@dataclass(frozen=True)
class RoutingPolicy:
    """The routing rules, and the retention time of each `Retention` kind."""

    rules: Sequence[Rule]
    retention_times_s: Mapping[Retention, float]  # measured from routing; a kind without an entry never expires


class Transfer(NamedTuple):
    """The spool files to send to one destination."""

    destination: Destination
    files: list[str]
    new_series: NewSeries | None  # set if copies are sent instead of the original instances


@dataclass(frozen=True)
class RoutingPlan:
    """The actions that the router must execute for one study."""

    state: StudyState  # the state after the plan has been executed
    new_records: list[Record]
    transfers: list[Transfer]
    report_volumes: list[Volume]  # empty unless a new report is due
    retained_files: dict[str, Retention]  # each present file is either here or in `expired_files`
    expired_files: dict[str, Retention]
    next_expiry_s: float | None  # on the same clock as `now_s`


def plan_routing(
    state: StudyState, present_files: Set[str], policy: RoutingPolicy, now_s: float, can_wait: bool
) -> RoutingPlan:
    """Plan the routing of a study, all of whose `present_files` are classified in `state`.

    If `can_wait`, a new series that appears incomplete is not yet recorded or forwarded. `now_s` is a Unix time.
    """
    waiting = [s for s in state.series if can_wait and s.routed_at_s is None and _is_incomplete(s, state.series)]
    ready = [series for series in state.series if series not in waiting]
    new_records = [volume.record for series in ready if series.routed_at_s is None for volume in series.volumes]
    ready = [replace(series, routed_at_s=now_s) if series.routed_at_s is None else series for series in ready]
    # A waiting volume may be the best volume of any phase, and must be included in the report.
    is_study_complete = not any(_is_ct_volume(volume) for series in waiting for volume in series.volumes)
    rules = [rule for rule in policy.rules if is_study_complete or rule.volumes != "best"]

    forwarded = {name: state.forwarded.get(name, frozenset()) for name in present_files}
    transfers = []
    for transfer in _select_transfers(ready, rules):
        delivery_key = compute_digest(
            str(transfer.destination), transfer.new_series.uid if transfer.new_series else False
        )
        if unsent_files := [
            name for name in transfer.files if name in forwarded and delivery_key not in forwarded[name]
        ]:
            transfers.append(transfer._replace(files=unsent_files))
            forwarded |= {name: forwarded[name] | {delivery_key} for name in unsent_files}

    retained, expired, expiry_times_s = dict.fromkeys(present_files, Retention.WAITING), {}, []
    for series in ready if is_study_complete else ():
        for name, retention in _assign_retention(series, forwarded, policy.rules).items():
            retained[name] = retention
            if retention in policy.retention_times_s and series.routed_at_s is not None:
                if (expiry_s := series.routed_at_s + policy.retention_times_s[retention]) <= now_s:
                    expired[name] = retained.pop(name)
                else:
                    expiry_times_s.append(expiry_s)

    report_volumes = [volume for series in ready for volume in series.volumes if _is_ct_volume(volume)]
    report_key = (
        compute_digest(sorted(sorted(v.files) for v in report_volumes)) if is_study_complete else state.report_key
    )
    return RoutingPlan(
        StudyState((*ready, *waiting), {name: keys for name, keys in forwarded.items() if keys}, report_key),
        new_records,
        transfers,
        report_volumes if report_key != state.report_key else [],
        retained,
        expired,
        min(expiry_times_s, default=None),
    )


def _is_ct_volume(volume: Volume) -> bool:
    return volume.record["status"] in (OK, REVIEW)


def _is_incomplete(series: SeriesState, all_series: Sequence[SeriesState]) -> bool:
    """Return whether the sender appears to have paused in the middle of `series`."""
    if any(_is_short_or_has_gaps(volume.record) for volume in series.volumes):
        return True
    # The first part of a long scan resembles a complete chest or pelvis scan, so a series without the complete liver
    # counts as incomplete until the sender has started another series.
    last_sequence_number = max(map(get_sequence_number, series.files))
    has_later_series = any(min(map(get_sequence_number, other.files)) > last_sequence_number for other in all_series)
    return not has_later_series and any(
        volume.record["liver_coverage"] in ("part", "none") for volume in series.volumes
    )


def _is_short_or_has_gaps(record: Record) -> bool:
    is_short = record["coverage_mm"] is not None and record["coverage_mm"] < MIN_COMPLETE_COVERAGE_MM
    return is_short or not {*_FRAGMENT_CODES, WarningCode.UNEVEN_SPACING, WarningCode.STRAY_SLICES}.isdisjoint(
        record["codes"]
    )


def _select_transfers(all_series: Sequence[SeriesState], rules: Sequence[Rule]) -> Iterator[Transfer]:
    """Yield every transfer that `rules` select, including files that were already forwarded or have expired."""
    # Ids depend on the order of arrival, and so must not break a tie between the best volumes.
    volumes = {
        f"{min(volume.instance_keys)}-{volume.record['part']}-{volume.record['id']}": volume
        for series in all_series
        for volume in _get_routable_volumes(series)
    }
    records = [volume.record.copy_with(id=key) for key, volume in volumes.items()]
    for rule in rules:
        for volume in (volumes[record["id"]] for record in rule.select_records(records)):
            yield Transfer(rule.to, sorted(volume.files), NewSeries.from_record(volume.record) if rule.copy_ else None)
        for series in all_series if rule.phase == REVIEW else ():  # repeated and stray slices
            yield Transfer(rule.to, sorted(series.files.difference(*(v.files for v in series.volumes))), None)


def _get_routable_volumes(series: SeriesState) -> list[Volume]:
    """Return the volumes of `series`, with the status `review` for those that share a file with another volume.

    A multi-frame instance that contains several volumes cannot be forwarded as a single phase.
    """
    volume_counts = Counter(name for volume in series.volumes for name in volume.files)
    return [
        replace(volume, record=volume.record.copy_with(status=REVIEW))
        if any(volume_counts[name] > 1 for name in volume.files)
        else volume
        for volume in series.volumes
    ]


def _assign_retention(
    series: SeriesState, forwarded: Mapping[str, Set[str]], rules: Sequence[Rule]
) -> dict[str, Retention]:
    """Return the retention of each file of `series` that is in the spool. The keys of `forwarded` list those files."""
    present_files = series.files & forwarded.keys()
    retentions = {name: Retention.DECIDED if forwarded[name] else Retention.UNDECIDED for name in present_files}
    for volume in _get_routable_volumes(series):
        record, files = volume.record, volume.files & present_files
        if _FRAGMENT_CODES.intersection(record["codes"]) or any(rule.needs_more_coverage(record) for rule in rules):
            retentions |= dict.fromkeys(files, Retention.UNDECIDED)
        elif volume.has_transient_failure:
            retentions |= {name: Retention.UNREADABLE for name in files if not forwarded[name]}
        elif record["status"] in (OK, SKIPPED) and not _is_short_or_has_gaps(record):
            retentions |= dict.fromkeys(files, Retention.DECIDED)
    return retentions
