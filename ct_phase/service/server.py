"""Starts the service's components, and runs them until shutdown."""

import logging
import os
import signal
import socket
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from threading import Event, Thread

import uvicorn
from starlette.applications import Starlette

from ct_phase.errors import UsageError
from ct_phase.inference.engine import Engine
from ct_phase.records.record import REVIEW
from ct_phase.service import telemetry
from ct_phase.service.connections import configure_pynetdicom
from ct_phase.service.forwarder import Forwarder
from ct_phase.service.outbox import open_outboxes
from ct_phase.service.receiver import Receiver
from ct_phase.service.result_log import ResultLog
from ct_phase.service.router import Router
from ct_phase.service.settings import Settings
from ct_phase.service.spool import Spool
from ct_phase.service.spool_migration import prepare_spool
from ct_phase.service.web import create_http_app
from ct_phase.utils.tls import watch_tls_errors

_SHUTDOWN_TIMEOUT_S = 5  # stopping earlier loses no data; waiting only avoids sending an instance twice
_TYPICAL_SLICE_BYTES = 2**20


def run_service(spool_directory: Path, settings: Settings, engine: Engine) -> int:
    """Run the service until SIGTERM or SIGINT. Return the exit status: 1 if a thread failed, otherwise 0."""
    _validate_rule_phases(settings, engine)
    threads = _ThreadGroup()
    with ExitStack() as exit_stack:
        spool = exit_stack.enter_context(
            closing(Spool(spool_directory, limit_bytes=round(settings.max_spool_mb * 2**20)))
        )
        _set_private_umask()
        _suppress_library_logs()
        prepare_spool(spool)
        result_log = _open_result_log(settings.results or spool.directory / "results.csv", engine)
        configure_pynetdicom()
        _register_spool_metrics(spool)
        outboxes = open_outboxes(spool, settings.destinations)
        router = Router(settings, spool, engine, outboxes, result_log)
        with _convert_bind_error("dicom_port", settings.dicom_port):
            receiver = exit_stack.enter_context(closing(Receiver(settings, spool)))
        if settings.http_port:
            app = create_http_app(
                settings, spool, engine, is_accepting=partial(spool.ensure_free_space, _TYPICAL_SLICE_BYTES)
            )
            threads.start_thread(_create_http_server(app, settings, settings.http_port))
        for outbox in outboxes.values():
            forwarder = Forwarder(outbox, settings.ae_title, settings.tls.create_client_context(), engine.pool)
            threads.start_thread(exit_stack.enter_context(closing(forwarder)).run)
        threads.start_thread(router.run)
        receiver.start_listening()
        telemetry.log_event(
            "listening",
            host=settings.host,
            dicom_port=settings.dicom_port,
            http_port=settings.http_port,
            ae_title=settings.ae_title,
            rules=len(settings.rules),
            results=result_log.path,
        )
        threads.wait_for_shutdown()
    telemetry.log_event("stopped")
    return int(threads.has_failed)


class _ThreadGroup:
    """Threads that all stop when one exits, so that the service never acknowledges instances it cannot deliver."""

    def __init__(self) -> None:
        self.has_failed = False
        self._stop_event = Event()
        self._threads: list[Thread] = []

    def start_thread(self, target: Callable[[Event], None]) -> None:
        """Run `target` in a daemon thread, passing it the event that signals shutdown."""
        self._threads.append(thread := Thread(target=self._run_target, args=[target], daemon=True))
        thread.start()

    def wait_for_shutdown(self) -> None:
        """Block until SIGTERM, SIGINT or the exit of a thread, then join the threads within `_SHUTDOWN_TIMEOUT_S`."""
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(signal_number, lambda *_: self._stop_event.set())
        self._stop_event.wait()
        for thread in self._threads:
            thread.join(_SHUTDOWN_TIMEOUT_S / len(self._threads))

    def _run_target(self, target: Callable[[Event], None]) -> None:
        try:
            target(self._stop_event)
        except Exception as error:
            telemetry.log_warning("failed", cause=telemetry.describe_error(error))
            self.has_failed = True
        finally:
            self._stop_event.set()


def _validate_rule_phases(settings: Settings, engine: Engine) -> None:
    for rule_number, rule in enumerate(settings.rules, 1):
        if rule.phase not in (*engine.model_info.labels, REVIEW):
            raise UsageError(f"invalid settings: rule {rule_number}, phase: {rule.phase!r} is not a label of the model")


def _set_private_umask() -> None:
    os.umask(0o077)


def _suppress_library_logs() -> None:
    warnings.simplefilter("ignore")  # these libraries quote header values
    for library in ("pydicom", "pynetdicom", "highdicom", "uvicorn", "python_multipart"):
        logging.getLogger(library).setLevel(logging.CRITICAL + 1)


def _register_spool_metrics(spool: Spool) -> None:
    telemetry.OPEN_STUDIES.set_function(lambda: spool.registry.open_study_count)
    telemetry.SPOOL_BYTES.set_function(lambda: spool.used_bytes)
    telemetry.SPOOL_LIMIT_BYTES.set(spool.limit_bytes)


def _open_result_log(path: Path, engine: Engine) -> ResultLog:
    try:
        return ResultLog(path, engine.model_info)
    except (UsageError, OSError) as error:
        raise UsageError(f"invalid settings: results: {error}") from None


def _create_http_server(app: Starlette, settings: Settings, port: int) -> Callable[[Event], None]:
    """Bind `port`, and return a thread target that serves `app` on it."""
    with _convert_bind_error("http_port", port):
        family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        listener = socket.create_server((settings.host, port), family=family)
    config = uvicorn.Config(app, log_config=None, proxy_headers=False, limit_concurrency=100)
    config.load()
    config.ssl = settings.tls.create_server_context(requires_certificate=False)
    if config.ssl:
        watch_tls_errors(
            config.ssl, lambda error: telemetry.report_rejection("TLS", detail=telemetry.describe_error(error))
        )
    return lambda stop_event: uvicorn.Server(config).run([listener])


@contextmanager
def _convert_bind_error(key: str, port: int) -> Iterator[None]:
    """Convert an OSError to a UsageError that names the settings `key` and its value `port`."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"invalid settings: host or {key} {port}: {os.strerror(error.errno or 0)}") from None
