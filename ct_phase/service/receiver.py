"""Handles C-ECHO and C-STORE requests. An instance is acknowledged only after it is synced to disk."""

from collections import Counter, defaultdict
from enum import IntEnum
from threading import Lock, Thread

from pydicom import uid
from pynetdicom import AE, build_context, evt
from pynetdicom.presentation import PresentationContext
from pynetdicom.service_class import StorageServiceClass
from pynetdicom.sop_class import Verification, uid_to_service_class

from ct_phase.errors import print_debug_traceback
from ct_phase.formats.dicom.codecs import TRANSFER_SYNTAXES
from ct_phase.formats.dicom.generated_uids import is_generated_uid
from ct_phase.formats.dicom.tags import HeaderParser
from ct_phase.service.connections import MAX_PDU_BYTES, NETWORK_TIMEOUT_S, Connection
from ct_phase.service.instances import parse_identity
from ct_phase.service.listener import Listener
from ct_phase.service.settings import Settings
from ct_phase.service.spool import Spool
from ct_phase.service.telemetry import RECEIVED_INSTANCES, describe_error, log_event, report_rejection

# A-ASSOCIATE-RJ: permanent, by the service user, calling AE title not recognized (PS3.8 9.3.4).
_UNKNOWN_CALLER_REJECTION = (1, 1, 3)


class Status(IntEnum):
    """The C-STORE response statuses that the service uses (PS3.4 B.2.3)."""

    SUCCESS = 0x0000
    OUT_OF_RESOURCES = 0xA700  # the sender should retry later
    CANNOT_UNDERSTAND = 0xC000


class Receiver:
    """The service's Storage SCP."""

    def __init__(self, settings: Settings, spool: Spool) -> None:
        """Bind the DICOM port. Connections are handled only after `start_listening`."""
        self._settings, self._spool = settings, spool
        application_entity = AE(settings.ae_title)
        application_entity.require_called_aet = True
        application_entity.maximum_associations, application_entity.maximum_pdu_size = (
            settings.max_associations,
            MAX_PDU_BYTES,
        )
        application_entity.network_timeout = NETWORK_TIMEOUT_S
        application_entity.add_supported_context(Verification)
        self._listener: Listener = application_entity.make_server(
            (settings.host, settings.dicom_port),
            evt_handlers=[(evt.EVT_CONN_OPEN, self._handle_connection)],
            server_class=Listener,
            settings=settings,
        )

    def start_listening(self) -> None:
        # Replicates `AE.start_server`, which has no parameter for the server class.
        self._listener.ae._servers.append(self._listener)
        Thread(target=self._listener.serve_forever, daemon=True).start()

    def close(self) -> None:
        self._listener.ae.shutdown()
        self._listener.server_close()

    def _handle_connection(self, event: evt.Event) -> None:
        Connection(event, max_message_bytes=round(self._settings.max_instance_mb * 2**20))
        handler = _AssociationHandler(self._settings, self._spool)
        event.assoc.bind(evt.EVT_REQUESTED, handler.handle_request)
        event.assoc.bind(evt.EVT_REJECTED, handler.handle_rejection)
        event.assoc.bind(evt.EVT_C_STORE, handler.handle_instance)
        event.assoc.bind(evt.EVT_CONN_CLOSE, handler.handle_close)
        for end_event in (evt.EVT_RELEASED, evt.EVT_ABORTED):
            event.assoc.bind(end_event, handler.handle_end)


class _AssociationHandler:
    """The pynetdicom event handlers of one incoming association."""

    def __init__(self, settings: Settings, spool: Spool) -> None:
        self._settings, self._spool = settings, spool
        self._parser, self._calling_ae_title = HeaderParser(), ""
        self._stored_counts: Counter[str] = Counter()  # by study
        self._current_study: str | None = None
        self._lock = Lock()

    def handle_request(self, event: evt.Event) -> None:
        """Reject a caller that is not in `senders`; otherwise set the supported presentation contexts."""
        association, senders = event.assoc, self._settings.senders
        self._calling_ae_title, address = (
            association.requestor.primitive.calling_ae_title,
            association.requestor.address,
        )
        if senders and not any(sender.matches_caller(self._calling_ae_title, address) for sender in senders):
            association.acse.send_reject(*_UNKNOWN_CALLER_REJECTION)
            self.handle_rejection(event)
            association.kill()
        else:
            proposed_contexts = association.requestor.primitive.presentation_context_definition_list
            association.acceptor.supported_contexts = _negotiate_contexts(proposed_contexts)

    def handle_rejection(self, event: evt.Event) -> None:
        cause = event.assoc.acceptor.primitive.reason_str.lower()
        report_rejection(cause, sender=self._calling_ae_title, address=event.assoc.requestor.address)

    def handle_instance(self, event: evt.Event) -> Status:
        """Store the instance of a C-STORE request in the spool, and return the response status."""
        # Storing it would cause a loop with a PACS that forwards everything.
        if is_generated_uid(event.request.AffectedSOPInstanceUID):
            log_event(
                "ignored", sender=self._calling_ae_title, cause="the instance is a copy or report generated by ct-phase"
            )
            return Status.SUCCESS
        content = event.encoded_dataset()
        try:
            identity = parse_identity(content, self._parser)
        except Exception as error:
            print_debug_traceback(error)
            report_rejection("unreadable", sender=self._calling_ae_title)
            return Status.CANNOT_UNDERSTAND
        try:
            study = self._spool.store_instance(identity, content)
        except OSError as error:
            report_rejection(describe_error(error), sender=self._calling_ae_title)
            return Status.OUT_OF_RESOURCES
        self._set_current_study(study)
        self._stored_counts[study] += 1
        RECEIVED_INSTANCES.inc()
        return Status.SUCCESS

    def handle_end(self, event: evt.Event) -> None:
        """End the active transfer after a release or an abort, and log the instance count of each study."""
        self._set_current_study(None)
        while self._stored_counts:
            study, instance_count = self._stored_counts.popitem()
            log_event("received", study=study, instances=instance_count, sender=self._calling_ae_title)

    def handle_close(self, event: evt.Event) -> None:
        """Free the slot of a connection that closed without a request; pynetdicom would hold it for 30 s."""
        if event.assoc.requestor.primitive is None:
            event.assoc.dul.to_user_queue.put(None)

    def _set_current_study(self, study: str | None) -> None:
        with self._lock:
            if study != self._current_study:
                self._spool.update_active_transfer(self._current_study, study)
                self._current_study = study


def _negotiate_contexts(proposed_contexts: list[PresentationContext]) -> list[PresentationContext]:
    """Return the supported contexts: any storage class, in the first supported syntax of each proposal.

    pynetdicom has a single preference order per SOP class, so each of `proposed_contexts` is reduced to that syntax in
    place.
    """
    syntaxes: dict[uid.UID, list[uid.UID]] = defaultdict(list)
    for context in proposed_contexts:
        supported_syntaxes = [syntax for syntax in context.transfer_syntax if syntax in TRANSFER_SYNTAXES]
        is_storage = uid_to_service_class(context.abstract_syntax) is StorageServiceClass
        if supported_syntaxes and (is_storage or context.abstract_syntax == Verification):
            context.transfer_syntax = supported_syntaxes[:1]
            syntaxes[context.abstract_syntax] += supported_syntaxes[:1]
    return [
        build_context(sop_class, list(dict.fromkeys(class_syntaxes))) for sop_class, class_syntaxes in syntaxes.items()
    ]
