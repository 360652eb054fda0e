"""Classifies each study once it is idle, and executes its routing plan.

Each step is persisted before the next starts, and instances are deleted last. If the process is killed at any point,
the study is routed again, and at worst an instance is sent twice.
"""

import time
from collections import Counter
from dataclasses import dataclass, field
from threading import Event

from ct_phase.errors import UnreadableError
from ct_phase.inference.engine import Engine
from ct_phase.records.record import OK, Record
from ct_phase.service.backoff import Backoff
from ct_phase.service.classification import classify_new_series
from ct_phase.service.instances import find_latest_versions, get_sequence_number
from ct_phase.service.outbox import Outbox
from ct_phase.service.peers import Destination
from ct_phase.service.reports import build_report
from ct_phase.service.result_log import ResultLog
from ct_phase.service.routing import Retention, RoutingPlan, RoutingPolicy, plan_routing
from ct_phase.service.settings import Settings
from ct_phase.service.spool import Spool
from ct_phase.service.study_state import SeriesState, StudyState, Volume, merge_series
from ct_phase.service.telemetry import (
    CLASSIFIED_VOLUMES,
    EXPIRED_INSTANCES,
    ROUTING_SECONDS,
    describe_error,
    log_event,
    log_warning,
)

STATE_RETENTION_S = 7 * 24 * 3600  # after the study's last instance has left the spool

_POLL_INTERVAL_S = 0.05
_MAX_RETRIES = 3


@dataclass
class _Schedule:
    """The routing schedule of one study. Times are time.monotonic() values."""

    last_arrival_s: float
    due_s: float = 0.0
    backoff: Backoff = field(default_factory=Backoff)
    is_first_run: bool = True


class Router:
    """Classifies idle studies, writes their records, enqueues forward jobs, and deletes expired files."""

    def __init__(
        self,
        settings: Settings,
        spool: Spool,
        engine: Engine,
        outboxes: dict[Destination, Outbox],
        result_log: ResultLog,
    ) -> None:
        self._settings, self._spool, self._engine = settings, spool, engine
        self._outboxes, self._result_log = outboxes, result_log
        retention_times_s = {
            Retention.UNDECIDED: settings.keep_s,
            Retention.DECIDED: min(settings.keep_decided_s, settings.keep_s),
        }
        self._policy = RoutingPolicy(settings.rules, retention_times_s)
        self._schedules: dict[str, _Schedule] = {}

    def run(self, stop_event: Event) -> None:
        """Poll the spool and route the studies that are due, until `stop_event` is set."""
        while not stop_event.wait(_POLL_INTERVAL_S):
            idle_studies = self._spool.close_idle_studies(self._settings.settle_s, self._settings.incomplete_timeout_s)
            self._schedules |= {study: _Schedule(last_arrival_s) for study, last_arrival_s in idle_studies.items()}
            now_s = time.monotonic()
            for study in [study for study, schedule in self._schedules.items() if schedule.due_s <= now_s]:
                if not (stop_event.is_set() or self._spool.registry.is_open(study)):
                    self._try_routing(study, self._schedules[study])

    def _try_routing(self, study: str, schedule: _Schedule) -> None:
        try:
            self._route_study(study, schedule)
        except Exception as error:
            delay_s = schedule.backoff.record_failure()
            schedule.due_s = time.monotonic() + delay_s
            log_warning("unrouted", study=study, cause=describe_error(error), retry_in_s=delay_s)

    def _route_study(self, study: str, schedule: _Schedule) -> None:
        start_s = time.monotonic()
        self._spool.set_evictable_files(study, ())
        present_files = find_latest_versions(all_versions := self._spool.list_files(study))
        self._spool.delete_study_files(study, all_versions - present_files)
        state = saved_state = StudyState.from_file(state_path := self._spool.get_state_path(study))
        if not present_files:
            self._expire_state(study, schedule)
            return
        if new_files := state.find_unclassified_files(present_files, includes_failures=schedule.is_first_run):
            classified = classify_new_series(self._engine, self._spool.studies_directory / study, new_files)
            if self._spool.registry.is_open(study):  # more instances have arrived: wait until the study is idle again
                return
            _raise_on_transient_failure(classified, schedule.backoff)
            state = merge_series(state, classified)

        deadline_s = schedule.last_arrival_s + self._settings.incomplete_timeout_s
        plan = plan_routing(state, present_files, self._policy, time.time(), can_wait=time.monotonic() < deadline_s)
        self._append_records(study, plan.new_records)
        for destination, files, new_series in plan.transfers:
            self._outboxes[destination].enqueue_job(
                study, (self._spool.studies_directory / study / name for name in files), new_series
            )
        self._enqueue_report(study, plan.report_volumes, present_files)
        if plan.state != saved_state:
            plan.state.save_to_file(state_path)
        self._spool.delete_study_files(study, plan.expired_files)
        decided_files = [name for name, retention in plan.retained_files.items() if retention is Retention.DECIDED]
        self._spool.set_evictable_files(study, decided_files)

        _log_plan(study, plan, has_new_files=bool(new_files))
        if new_files:
            ROUTING_SECONDS.observe(time.monotonic() - start_s)
        schedule.is_first_run, schedule.backoff = False, Backoff()
        delay_s = STATE_RETENTION_S if plan.next_expiry_s is None else plan.next_expiry_s - time.time()
        schedule.due_s = deadline_s if Retention.WAITING in plan.retained_files.values() else time.monotonic() + delay_s

    def _expire_state(self, study: str, schedule: _Schedule) -> None:
        schedule.due_s = schedule.last_arrival_s + STATE_RETENTION_S
        if schedule.due_s <= time.monotonic():
            self._spool.delete_study_state(study)
            del self._schedules[study]

    def _append_records(self, study: str, records: list[Record]) -> None:
        self._result_log.append_records(records)
        for record in records:
            phase = record["label"] if record["status"] == OK else None
            CLASSIFIED_VOLUMES.labels(record["status"], phase or "").inc()
            codes = ",".join(record["codes"]) or None
            log_event("classified", study=study, id=record["id"], status=record["status"], phase=phase, codes=codes)

    def _enqueue_report(self, study: str, volumes: list[Volume], present_files: set[str]) -> None:
        if not (self._settings.report_to and volumes):
            return
        # The latest image has the latest corrections to the patient's and the study's attributes.
        latest_file = max(
            present_files & {name for volume in volumes for name in volume.files} or present_files,
            key=get_sequence_number,
        )
        try:
            report = build_report(
                study, volumes, self._spool.studies_directory / study / latest_file, self._engine.model_info.identity
            )
        except (ValueError, AttributeError, TypeError) as error:  # the header is invalid, so a retry would fail too
            log_warning("unreported", study=study, cause=describe_error(error))
            return
        if report:
            with self._spool.write_temporary_file(report) as report_path:
                self._outboxes[self._settings.report_to].enqueue_job(study, [report_path])


def _raise_on_transient_failure(classified: list[SeriesState], backoff: Backoff) -> None:
    """Raise UnreadableError for a transient failure in `classified`, until `backoff` reaches `_MAX_RETRIES`.

    A worker may have died for an unrelated reason, such as a shutdown, so an error is recorded only if it recurs.
    """
    for volume in (volume for series in classified for volume in series.volumes):
        if volume.has_transient_failure and backoff.failure_count < _MAX_RETRIES:
            raise UnreadableError(volume.record["reason"] or "")


def _log_plan(study: str, plan: RoutingPlan, has_new_files: bool) -> None:
    counts = Counter(plan.retained_files.values())
    if has_new_files and counts[Retention.WAITING]:
        log_event("waiting", study=study, instances=counts[Retention.WAITING], cause="a series looks incomplete")
    if plan.new_records or plan.transfers:
        forwarded_count = len({name for transfer in plan.transfers for name in transfer.files})
        log_event(
            "routed",
            study=study,
            instances=len(plan.retained_files) + len(plan.expired_files),
            forwarded=forwarded_count,
            kept=counts[Retention.UNDECIDED],
            unread=counts[Retention.UNREADABLE],
        )
    for retention, count in Counter(plan.expired_files.values()).items():
        EXPIRED_INSTANCES.labels(retention).inc(count)
        (log_warning if retention is Retention.UNDECIDED else log_event)(
            "expired", study=study, kind=retention, instances=count
        )
