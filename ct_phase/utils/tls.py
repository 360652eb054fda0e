"""The TLS settings of the service and of the DICOMweb client."""

import ssl
from collections.abc import Callable
from pathlib import Path
from typing import Any


def create_tls_context(purpose: ssl.Purpose, authority: Path | None = None) -> ssl.SSLContext:
    """Return a context that verifies peers against the PEM file `authority`, by default the system's CAs.

    Verification follows OpenSSL's defaults. Python's strict mode also requires key usage and key identifier
    extensions, which the certificates of many private CAs lack.
    """
    context = ssl.create_default_context(purpose, cafile=authority)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


def watch_tls_errors(context: ssl.SSLContext, handle_error: Callable[[ssl.SSLError], object]) -> None:
    """Pass each TLS failure on a connection of `context` to `handle_error`. pynetdicom and asyncio discard them."""

    def wrap_method(method: Callable[..., Any]) -> Callable[..., Any]:
        def call_method(*arguments: Any, **options: Any) -> Any:
            try:
                return method(*arguments, **options)
            except ssl.SSLError as error:
                if not isinstance(error, ssl.SSLWantReadError | ssl.SSLWantWriteError | ssl.SSLZeroReturnError):
                    handle_error(error)
                raise

        return call_method

    # With TLS 1.3, the rejection of a client certificate is reported to the client only on its next read.
    for attribute, base in (("sslsocket_class", ssl.SSLSocket), ("sslobject_class", ssl.SSLObject)):
        methods = {name: wrap_method(getattr(base, name)) for name in ("do_handshake", "read")}
        setattr(context, attribute, type(base.__name__, (base,), methods))
