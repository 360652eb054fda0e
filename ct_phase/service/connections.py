"""Configures the socket of a pynetdicom association for throughput, with limits on idle time and message size."""

import socket

from pynetdicom import Association, _config, evt

from ct_phase.service.telemetry import report_rejection

NETWORK_TIMEOUT_S = 60.0  # a peer that is idle for longer is disconnected
MAX_PDU_BYTES = 2**20
# Some peers exceed the negotiated PDU size; this bounds the allocation for a declared length.
_MAX_READ_BYTES = 16 * MAX_PDU_BYTES


def configure_pynetdicom() -> None:
    """Disable pynetdicom's event logging and enable chunked sending, for the entire process."""
    _config.LOG_HANDLER_LEVEL = "none"  # its log lines contain UIDs, and formatting them takes 10% of the run time
    _config.STORE_SEND_CHUNKED_DATASET = True  # send the bytes of a file without parsing them


class Connection:
    """A replacement for pynetdicom's socket reader, which reads 4 KiB at a time and does not limit lengths.

    The constructor installs it on the association of `event`. The connection is aborted if the peer sends more than
    `max_message_bytes` between two outgoing DIMSE messages.
    """

    def __init__(self, event: evt.Event, max_message_bytes: int) -> None:
        transport = event.assoc.dul.socket
        self._socket: socket.socket = transport.socket
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # avoids a 40 ms delay per response
        self._socket.settimeout(NETWORK_TIMEOUT_S)
        self._max_message_bytes, self._message_bytes = max_message_bytes, 0
        transport.recv = self._receive_bytes
        event.assoc.bind(evt.EVT_DIMSE_SENT, self._reset_message_bytes)

    def _reset_message_bytes(self, event: evt.Event) -> None:
        self._message_bytes = 0

    def _receive_bytes(self, size_bytes: int) -> bytearray:
        self._message_bytes += size_bytes
        if self._message_bytes > self._max_message_bytes or size_bytes > _MAX_READ_BYTES:
            report_rejection("too large", detail="a message exceeds max_instance_mb")
            raise ConnectionAbortedError
        buffer, received_bytes = bytearray(size_bytes), 0
        with memoryview(buffer) as view:
            while received_bytes < size_bytes and (chunk_bytes := self._socket.recv_into(view[received_bytes:])):
                received_bytes += chunk_bytes
                if hasattr(socket, "TCP_QUICKACK"):  # many peers delay their next packet until the ACK
                    self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        del buffer[received_bytes:]
        return buffer


def reserve_responses_for_caller(association: Association) -> None:
    """Make non-blocking DIMSE reads on `association` return no message.

    Under load, pynetdicom's reactor loop can otherwise consume and discard the response that a C-STORE is waiting for.
    """
    get_message = association.dimse.get_msg
    association.dimse.get_msg = lambda block=False: get_message(block) if block else (None, None)
