"""Sends one destination's jobs, and retries until each instance has been acknowledged."""

import io
import os
import ssl
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from threading import Event
from typing import NamedTuple, Self

import pydicom
from pydicom import uid
from pydicom.filereader import read_file_meta_info
from pynetdicom import AE, Association, build_context, evt
from pynetdicom.status import STATUS_SUCCESS, STATUS_WARNING, code_to_category

from ct_phase.errors import UnreadableError
from ct_phase.service.backoff import Backoff
from ct_phase.service.connections import MAX_PDU_BYTES, NETWORK_TIMEOUT_S, Connection, reserve_responses_for_caller
from ct_phase.service.outbox import ForwardJob, Outbox
from ct_phase.service.rewriting import NewSeries, has_odd_length, rewrite_instance
from ct_phase.service.telemetry import FAILED_DELIVERIES, SENT_INSTANCES, describe_error, log_event, log_warning
from ct_phase.utils.tls import watch_tls_errors
from ct_phase.workers.pool import Pool, Task, WorkerLostError

_NATIVE_SYNTAXES = (uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian)  # every node must accept implicit VR
_MAX_ENCODINGS = 42  # an association has 128 presentation contexts, and an encoding needs up to three
_CONNECT_TIMEOUT_S, _POLL_INTERVAL_S = 10.0, 0.5


class _Encoding(NamedTuple):
    sop_class: uid.UID
    syntax: uid.UID

    @classmethod
    def from_file(cls, instance_path: Path) -> Self:
        file_meta = read_file_meta_info(instance_path)
        return cls(file_meta.MediaStorageSOPClassUID, file_meta.TransferSyntaxUID)


class _UnreachableError(Exception):
    """The destination is unavailable, so no job can be sent."""


class _RejectedError(Exception):
    """The destination did not store an instance, but may accept others."""


class Forwarder:
    """Sends the jobs of one outbox by C-STORE.

    Each forwarder has a dedicated thread and `tls_context`, so that an unavailable destination blocks no other.
    """

    def __init__(self, outbox: Outbox, calling_ae_title: str, tls_context: ssl.SSLContext, pool: Pool) -> None:
        self._outbox, self._destination, self._tls_context, self._pool = outbox, outbox.destination, tls_context, pool
        self._tls_errors: list[ssl.SSLError] = []
        watch_tls_errors(tls_context, self._tls_errors.append)
        self._application_entity = AE(calling_ae_title)
        self._application_entity.connection_timeout = _CONNECT_TIMEOUT_S
        self._application_entity.dimse_timeout = self._application_entity.network_timeout = 5 * NETWORK_TIMEOUT_S
        self._backoff = Backoff()
        self._job_backoffs: dict[ForwardJob, Backoff] = defaultdict(Backoff)

    def run(self, stop_event: Event) -> None:
        """Send the jobs that are due, with exponential backoff after failures, until `stop_event` is set."""
        while not stop_event.is_set():
            self._outbox.has_new_job.clear()
            for job in self._outbox.list_jobs() if self._backoff.is_due else []:
                if self._backoff.is_due and self._job_backoffs[job].is_due and not stop_event.is_set():
                    self._try_job(job)
            self._outbox.has_new_job.wait(_POLL_INTERVAL_S)

    def close(self) -> None:
        """Abort any open association."""
        self._application_entity.shutdown()

    def _try_job(self, job: ForwardJob) -> None:
        try:
            self._send_job(job)
        except _UnreachableError as error:
            self._report_failure(job, str(error), self._backoff.record_failure())
        except Exception as error:
            cause = str(error) if isinstance(error, _RejectedError) else describe_error(error)
            self._report_failure(job, cause, self._job_backoffs[job].record_failure())
        else:
            del self._job_backoffs[job]

    def _report_failure(self, job: ForwardJob, cause: str, delay_s: float) -> None:
        FAILED_DELIVERIES.labels(self._destination).inc()
        log_warning("undelivered", study=job.study, destination=self._destination, cause=cause, retry_in_s=delay_s)

    def _send_job(self, job: ForwardJob) -> None:
        self._outbox.remove_superseded_instances(job)
        encodings = {instance_path: _Encoding.from_file(instance_path) for instance_path in job.list_instances()}
        proposed_encodings = list(dict.fromkeys(encodings.values()))[:_MAX_ENCODINGS]
        new_series, sent_count, rejections = job.read_new_series(), 0, []
        if encodings:
            with self._open_association(proposed_encodings) as association:
                for instance_path, encoding in encodings.items():
                    if not association.is_established:
                        break
                    try:
                        self._send_instance(association, instance_path, encoding, new_series)
                    except _RejectedError as rejection:
                        # Instances are sent in mtime order: retry this one last, as it may abort the association.
                        os.utime(instance_path)
                        rejections.append(rejection)
                    else:
                        self._outbox.remove_instance(instance_path)
                        SENT_INSTANCES.labels(self._destination).inc()
                        sent_count += 1
        if sent_count:
            log_event("delivered", study=job.study, destination=self._destination, instances=sent_count)
        if sent_count < len(encodings):
            raise rejections[0] if rejections else _RejectedError("the destination aborted the association")
        self._outbox.remove_empty_job(job)

    @contextmanager
    def _open_association(self, encodings: list[_Encoding]) -> Iterator[Association]:
        # Propose one syntax per context, or the destination may choose a native syntax although it accepts the
        # original.
        pairs = dict.fromkeys((e.sop_class, syntax) for e in encodings for syntax in (e.syntax, *_NATIVE_SYNTAXES))
        self._tls_errors.clear()
        try:
            association = self._application_entity.associate(
                self._destination.host,
                self._destination.port,
                [build_context(sop_class, syntax) for sop_class, syntax in pairs],
                ae_title=self._destination.ae_title,
                tls_args=(self._tls_context, self._destination.host) if self._destination.uses_tls else None,
                evt_handlers=[(evt.EVT_CONN_OPEN, partial(Connection, max_message_bytes=MAX_PDU_BYTES))],
            )
        except OSError as error:
            raise _UnreachableError(describe_error(error)) from None
        if association.is_rejected:
            raise _UnreachableError(
                f"the destination rejected the association: {association.acceptor.primitive.reason_str.lower()}"
            )
        if not association.is_established:
            if association.rejected_contexts:
                raise _RejectedError("the destination does not accept this SOP class")
            raise _UnreachableError(
                describe_error(self._tls_errors[0]) if self._tls_errors else "the destination does not respond"
            )
        self._backoff = Backoff()
        reserve_responses_for_caller(association)
        try:
            yield association
        finally:
            association.release()

    def _send_instance(
        self, association: Association, instance_path: Path, encoding: _Encoding, new_series: NewSeries | None
    ) -> None:
        contexts = [
            context for context in association.accepted_contexts if context.abstract_syntax == encoding.sop_class
        ]
        accepted_syntaxes = [context.transfer_syntax[0] for context in contexts]
        syntax = next(
            (candidate for candidate in (encoding.syntax, *_NATIVE_SYNTAXES) if candidate in accepted_syntaxes), None
        )
        if syntax is None:
            raise _RejectedError("the destination does not accept this SOP class")
        if new_series or syntax != encoding.syntax or has_odd_length(instance_path, syntax):
            response = association.send_c_store(self._rewrite_instance(instance_path, new_series, syntax))
        else:
            response = association.send_c_store(instance_path)
        if "Status" not in response:
            # The association may still appear established, and the next instance would block for minutes.
            association.kill()
            raise _RejectedError("the destination aborted the association")
        if code_to_category(response.Status) not in (STATUS_SUCCESS, STATUS_WARNING):
            raise _RejectedError(f"the destination responded with status {response.Status:04X}")

    def _rewrite_instance(self, instance_path: Path, new_series: NewSeries | None, syntax: str) -> pydicom.Dataset:
        """Rewrite the instance in a worker. The result stays in memory, because only sending frees a full disk."""
        task = Task(partial(rewrite_instance, instance_path, new_series, str(syntax)))
        try:
            return pydicom.dcmread(io.BytesIO(self._pool.submit(task).result()))
        except (UnreadableError, WorkerLostError) as error:
            raise _RejectedError(str(error)) from None
