"""Accepts TCP connections on the DICOM port."""

import socket
from threading import BoundedSemaphore
from typing import Any

from pynetdicom.transport import ThreadedAssociationServer

from ct_phase.service.settings import Settings
from ct_phase.service.telemetry import describe_error, report_rejection

_MAX_PENDING_CONNECTIONS = 256
_REQUEST_TIMEOUT_S = 30.0


class Listener(ThreadedAssociationServer):
    """A server that creates an association only after the peer has sent data and completed any TLS handshake."""

    request_queue_size = 64
    daemon_threads = True

    def __init__(self, *args: Any, settings: Settings, **kwargs: Any) -> None:
        self._settings, self._tls_context = settings, settings.tls.create_server_context()
        self._pending_slots = BoundedSemaphore(_MAX_PENDING_CONNECTIONS)
        super().__init__(*args, **kwargs)

    def verify_request(self, request: object, client_address: tuple[str, int]) -> bool:
        """Return False for an unknown address or during an overload, before a thread is started for the connection."""
        senders, address = self._settings.senders, client_address[0]
        if senders and not any(sender.has_address(address) for sender in senders):
            report_rejection("unknown address", address=address)
            return False
        is_overloaded = len(self.active_associations) >= 2 * self._settings.max_associations
        if is_overloaded or not self._pending_slots.acquire(blocking=False):
            report_rejection("too many connections", address=address)
            return False
        return True

    def finish_request(self, request: socket.socket, client_address: tuple[str, int]) -> None:
        """Wait for data, then start the association. Runs in a thread per connection, so idle peers block no others."""
        try:
            connection = self._wait_for_request(request, client_address[0])
        finally:
            self._pending_slots.release()
        if connection:
            super().finish_request(connection, client_address)
        else:
            request.close()

    def _wait_for_request(self, connection: socket.socket, address: str) -> socket.socket | None:
        connection.settimeout(_REQUEST_TIMEOUT_S)
        try:
            if not connection.recv(1, socket.MSG_PEEK):  # a TCP health check
                return None
        except OSError:
            return None
        try:
            return self._tls_context.wrap_socket(connection, server_side=True) if self._tls_context else connection
        except OSError as error:
            report_rejection("TLS handshake", address=address, detail=describe_error(error))
            return None
