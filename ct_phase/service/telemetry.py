"""The service's event log and Prometheus metrics. Neither contains patient tags."""

import json
import logging
import ssl
from datetime import UTC, datetime

from prometheus_client import Counter, Gauge, Histogram

from ct_phase.errors import UnreadableError, UsageError, describe_internal_error

logger = logging.getLogger(__name__)

RECEIVED_INSTANCES = Counter("ct_phase_instances_received", "Instances that were stored and acknowledged")
REJECTED_REQUESTS = Counter("ct_phase_refusals", "Instances and associations that were rejected", ["cause"])
CLASSIFIED_VOLUMES = Counter(
    "ct_phase_volumes", "Records that were written; phase is set only if status is ok", ["status", "phase"]
)
ROUTING_SECONDS = Histogram("ct_phase_routing_seconds", "Time from a study becoming idle until its jobs are enqueued")
SENT_INSTANCES = Counter("ct_phase_instances_sent", "Instances that a destination has acknowledged", ["destination"])
FAILED_DELIVERIES = Counter(
    "ct_phase_delivery_failures", "Delivery attempts that failed and will be retried", ["destination"]
)
PENDING_JOBS = Gauge("ct_phase_parcels_waiting", "Pending forward jobs (volumes and reports)", ["destination"])
EXPIRED_INSTANCES = Counter(
    "ct_phase_instances_expired", "Instances that were deleted when their retention time ended", ["kind"]
)
EVICTED_INSTANCES = Counter(
    "ct_phase_instances_evicted", "Decided instances that were deleted early to free spool space"
)
OPEN_STUDIES = Gauge("ct_phase_studies_open", "Studies that are not yet idle")
SPOOL_BYTES = Gauge("ct_phase_spool_bytes", "The size of the instances in the spool")
SPOOL_LIMIT_BYTES = Gauge("ct_phase_spool_limit_bytes", "The spool size above which senders must retry later")
HTTP_REQUESTS = Counter("ct_phase_http_requests", "Uploads, by HTTP response status", ["code"])


def log_event(event: str, level: int = logging.INFO, **fields: object) -> None:
    """Log `event` with a timestamp in logfmt, omitting the `fields` that are None.

    Values are quoted as JSON, so that a peer cannot inject a log line.
    """
    pairs = (f"{name}={_quote_value(value)}" for name, value in fields.items() if value is not None)
    logger.log(level, "%s", " ".join([datetime.now(UTC).isoformat(timespec="milliseconds"), event, *pairs]))


def log_warning(event: str, **fields: object) -> None:
    log_event(event, logging.WARNING, **fields)


def report_rejection(cause: str, **fields: object) -> None:
    """Count and log a rejected request. `cause` is a metric label; `fields` are only logged."""
    REJECTED_REQUESTS.labels(cause).inc()
    log_warning("refused", cause=cause, **fields)


def describe_error(error: Exception) -> str:
    """Return a description of `error` for the log. Library messages are omitted, because they may quote a header."""
    if isinstance(error, UnreadableError | UsageError):
        return str(error)
    if isinstance(error, ssl.SSLError):
        reason = getattr(error, "verify_message", None) or (error.reason or type(error).__name__).lower()
        return f"TLS failed: {reason.replace('_', ' ')}"
    if isinstance(error, OSError):
        return error.strerror or type(error).__name__
    return describe_internal_error(error)


def _quote_value(value: object) -> str:
    return json.dumps(value if isinstance(value, int | float) else str(value))
