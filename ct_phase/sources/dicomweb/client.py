"""Sends HTTP requests to a DICOMweb server, and retries its transient failures."""

import ipaddress
import os
import ssl
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum, auto
from functools import lru_cache
from http import HTTPStatus
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import requests
from requests.adapters import HTTPAdapter
from tenacity import RetryCallState, Retrying, retry_if_exception

from ct_phase.errors import UnreadableError, UsageError
from ct_phase.findings import ErrorCode
from ct_phase.sources.dicomweb.urls import TOKEN_VARIABLE
from ct_phase.utils.tls import create_tls_context

JsonDataset = dict[str, Any]  # a data set in the DICOM JSON model: elements by their tag in hexadecimal

JSON_MEDIA_TYPES = "application/dicom+json, application/json"

_MAX_ATTEMPTS = 7  # the backoff doubles after each attempt, and totals about 30 s
_INITIAL_BACKOFF_S, _MAX_RETRY_AFTER_S = 0.5, 60
_CONNECT_TIMEOUT_S, _READ_TIMEOUT_S = 10, 30
_STATUS_HINTS: dict[int, str] = {
    HTTPStatus.UNAUTHORIZED: f"; put a valid token in {TOKEN_VARIABLE}",
    HTTPStatus.FORBIDDEN: f"; is the token in {TOKEN_VARIABLE} allowed to read it?",
    HTTPStatus.NOT_FOUND: "; there is no such study, or this is not its DICOMweb address",
}


class RetryPolicy(Enum):
    """The policy for retrying a transient failure."""

    ALWAYS = auto()
    WHILE_BUSY = auto()  # only one retry after a server error; for a request that has a fallback
    ONCE = auto()  # for a request that the server need not support


class RequestError(UnreadableError):
    """A failed request. `status_code` is None if there was no response."""

    def __init__(self, message: str, status_code: int | None = None, retry_after_s: int = 0) -> None:
        super().__init__(message, ErrorCode.UNREACHABLE)
        self.status_code, self.retry_after_s = status_code, retry_after_s

    @property
    def is_transient(self) -> bool:
        """Whether a retry of the same request may succeed."""
        if self.status_code in (None, HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS):
            return True
        is_server_error = (self.status_code or 0) >= HTTPStatus.INTERNAL_SERVER_ERROR
        return is_server_error and self.status_code != HTTPStatus.NOT_IMPLEMENTED

    @property
    def is_specific_to_request(self) -> bool:
        """Whether another request for the same data may succeed: the server is up, and has accepted the token."""
        if self.status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            return False
        return not self.is_transient or self.status_code in (
            HTTPStatus.INTERNAL_SERVER_ERROR,
            HTTPStatus.GATEWAY_TIMEOUT,
        )


class JsonResponse(NamedTuple):
    """The datasets of a DICOM JSON response, and its warning."""

    datasets: list[JsonDataset]
    warning: str  # the Warning header, or empty


def get_json(
    url: str, parameters: Mapping[str, Any] | None = None, retry: RetryPolicy = RetryPolicy.ALWAYS
) -> JsonResponse:
    """Request datasets in the DICOM JSON model. An empty response has none. Raises UnreadableError on failure."""
    response = send_request(url, JSON_MEDIA_TYPES, parameters, retry)
    with suppress(requests.JSONDecodeError):
        content = response.json() if response.content.strip() else []
        datasets = content if isinstance(content, list) else [content]
        if all(
            isinstance(dataset, dict) and all(isinstance(element, dict) for element in dataset.values())
            for dataset in datasets
        ):
            return JsonResponse(datasets, response.headers.get("Warning", ""))
    raise RequestError("the server's response is not DICOM JSON", response.status_code)


def send_request(
    url: str, accept: str, parameters: Mapping[str, Any] | None = None, retry: RetryPolicy = RetryPolicy.ALWAYS
) -> requests.Response:
    """Send a GET request with the Accept header `accept`. Raises UnreadableError unless the response is a success."""
    session = _get_session(urlsplit(url)._replace(path="").geturl(), os.environ.get(TOKEN_VARIABLE, ""), os.getpid())

    def should_stop(state: RetryCallState) -> bool:
        should_retry_once = retry is RetryPolicy.ONCE or (
            retry is RetryPolicy.WHILE_BUSY and _get_error(state).is_specific_to_request
        )
        return state.attempt_number >= (2 if should_retry_once else _MAX_ATTEMPTS)

    retrying = Retrying(
        retry=retry_if_exception(lambda error: isinstance(error, RequestError) and error.is_transient),
        stop=should_stop,
        wait=lambda state: max(_INITIAL_BACKOFF_S * 2 ** (state.attempt_number - 1), _get_error(state).retry_after_s),
        reraise=True,
    )
    return retrying(_send_once, session, url, accept, parameters)


def _get_error(state: RetryCallState) -> RequestError:
    error = state.outcome and state.outcome.exception()
    assert isinstance(error, RequestError)
    return error


def _send_once(
    session: requests.Session, url: str, accept: str, parameters: Mapping[str, Any] | None
) -> requests.Response:
    """Send one request. Exception messages from `requests` are dropped, because they may quote the response."""
    try:
        timeouts = _CONNECT_TIMEOUT_S, _READ_TIMEOUT_S
        response = session.get(url, params=parameters, headers={"Accept": accept}, timeout=timeouts)
    except requests.exceptions.SSLError as error:
        raise UnreadableError(_describe_tls_error(error), ErrorCode.UNREACHABLE) from None
    except requests.RequestException:
        raise RequestError("the server does not answer") from None
    if not response.ok:
        status_code, retry_after = response.status_code, response.headers.get("Retry-After", "")
        retry_after_s = min(int(retry_after), _MAX_RETRY_AFTER_S) if retry_after.isdecimal() else 0
        raise RequestError(
            f"the server answered {status_code}{_STATUS_HINTS.get(status_code, '')}", status_code, retry_after_s
        )
    return response


def _describe_tls_error(error: BaseException | None) -> str:
    while error and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"the server's certificate is not trusted ({error.verify_message}); REQUESTS_CA_BUNDLE names other CAs"
    return "the TLS handshake with the server failed"


class _TlsAdapter(HTTPAdapter):
    def __init__(self) -> None:
        super().__init__()
        self._context = create_tls_context(ssl.Purpose.SERVER_AUTH)

    def build_connection_pool_key_attributes(self, *arguments: Any, **options: Any) -> Any:
        host_parameters, pool_options = super().build_connection_pool_key_attributes(*arguments, **options)
        return host_parameters, {**pool_options, "ssl_context": self._context}


@lru_cache(maxsize=4)
def _get_session(origin: str, token: str, process_id: int) -> requests.Session:
    """Return a cached session. `process_id` is part of the cache key, because processes cannot share a connection."""
    session = requests.Session()
    if urlsplit(origin).scheme == "https":
        session.mount("https://", _TlsAdapter())
    if token := token.strip():
        if not _is_secure_origin(origin):
            raise UsageError(f"{TOKEN_VARIABLE} would be sent unencrypted; use an https:// URL")
        if not (token.isascii() and token.isprintable()):
            raise UsageError(f"{TOKEN_VARIABLE} must be one line of ASCII")
        session.headers["Authorization"] = token if " " in token else f"Bearer {token}"
    return session


def _is_secure_origin(origin: str) -> bool:
    url = urlsplit(origin)
    if url.scheme == "https" or url.hostname == "localhost":
        return True
    with suppress(ValueError):  # a host name
        return ipaddress.ip_address(url.hostname or "").is_loopback
    return False
