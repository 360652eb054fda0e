"""The service's settings, from a TOML file and command-line options. Validation errors name the offending key."""

import ipaddress
import os
import ssl
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails

from ct_phase.errors import UsageError
from ct_phase.service.peers import Destination, Sender, validate_ae_title
from ct_phase.service.rules import Rule
from ct_phase.service.sections import ConfigSection, DestinationField, create_string_validator, wrap_string_in_list
from ct_phase.utils.csv_tables import decode_text, read_bytes
from ct_phase.utils.tls import create_tls_context

TOKEN_VARIABLE = "CT_PHASE_HTTP_TOKEN"
MIN_TOKEN_LENGTH = 16
INCOMPLETE_SETTLE_FACTOR = 10

Port = Annotated[int, Field(ge=1, le=65535, strict=True)]


def _parse_ip_address(text: str) -> str:
    return "127.0.0.1" if text.lower() == "localhost" else str(ipaddress.ip_address(text))


class Tls(ConfigSection):
    """The `[tls]` table of the configuration: paths of PEM files."""

    certificate: Path | None = None  # if set, the DICOM and HTTP ports accept only TLS
    key: Path | None = None
    authority: Path | None = None  # the CA of peer certificates; if set, DICOM senders must present one

    def create_server_context(self, requires_certificate: bool = True) -> ssl.SSLContext | None:
        """Return the TLS context for a listening port, or None if `certificate` is not set.

        Clients must present a certificate if `authority` is set and `requires_certificate` is true.
        """
        if self.certificate is None:
            return None
        context = self._create_context(ssl.Purpose.CLIENT_AUTH)
        context.verify_mode = ssl.CERT_REQUIRED if self.authority and requires_certificate else ssl.CERT_NONE
        return context

    def create_client_context(self) -> ssl.SSLContext:
        return self._create_context(ssl.Purpose.SERVER_AUTH)

    def _create_context(self, purpose: ssl.Purpose) -> ssl.SSLContext:
        context = create_tls_context(purpose, self.authority)
        if self.certificate:
            context.load_cert_chain(self.certificate, self.key, password="")  # never prompt for a password
        return context

    @model_validator(mode="after")
    def _validate_files(self) -> Self:
        if self.key and not self.certificate:
            raise ValueError("key requires certificate")
        for name, path in self:
            if path and not (path.is_file() and os.access(path, os.R_OK)):
                raise ValueError(f"{name} {path} is not a readable file")
        try:
            self.create_client_context()
        except ssl.SSLError:
            raise ValueError(
                "certificate, key and authority must be PEM files, and key must match certificate"
            ) from None
        return self


class Settings(ConfigSection):
    """The validated settings of the service. docs/serving.md describes each key."""

    host: Annotated[str, create_string_validator(_parse_ip_address)] = "127.0.0.1"
    dicom_port: Port = 11112
    http_port: Port | None = None
    ae_title: Annotated[str, create_string_validator(validate_ae_title)] = "CTPHASE"
    senders: Annotated[
        tuple[Annotated[Sender, create_string_validator(Sender.from_string)], ...], BeforeValidator(wrap_string_in_list)
    ] = ()
    settle_s: PositiveFloat = 30.0
    incomplete_settle_s: PositiveFloat | None = None
    keep_s: NonNegativeFloat = 7 * 24 * 3600.0
    keep_decided_s: NonNegativeFloat = 3600.0
    report_only: bool = False
    results: Path | None = None
    report_to: DestinationField | None = None
    max_spool_mb: PositiveFloat = 50_000.0
    max_instance_mb: PositiveFloat = 512.0
    max_upload_mb: PositiveFloat = 2048.0
    max_associations: PositiveInt = 16
    tls: Tls = Tls()
    rules: tuple[Rule, ...] = Field((), alias="rule")

    @property
    def http_token(self) -> str:
        return os.environ.get(TOKEN_VARIABLE, "").strip()

    @property
    def incomplete_timeout_s(self) -> float:
        """The time for which a study that appears incomplete must be idle before it is routed."""
        return max(self.incomplete_settle_s or INCOMPLETE_SETTLE_FACTOR * self.settle_s, self.settle_s)

    @property
    def destinations(self) -> list[Destination]:
        return list(dict.fromkeys(filter(None, [*(rule.to for rule in self.rules), self.report_to])))

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if not ipaddress.ip_address(self.host).is_loopback:
            if not self.senders:
                raise ValueError(f"senders (or --allow) is required, because host {self.host} is not loopback")
            if self.http_port and len(self.http_token) < MIN_TOKEN_LENGTH:
                raise ValueError(
                    f"http_port requires a token of at least {MIN_TOKEN_LENGTH} characters in {TOKEN_VARIABLE}, "
                    f"because host {self.host} is not loopback"
                )
        if self.http_port == self.dicom_port:
            raise ValueError(f"http_port and dicom_port must differ; both are {self.dicom_port}")
        for destination in self.destinations:
            if destination.port == self.dicom_port and destination.host in (self.host, "127.0.0.1", "localhost"):
                raise ValueError(f"the destination {destination} is this service's own dicom_port")
        if self.report_only and self.rules:
            raise ValueError("report_only disables forwarding, so it cannot be combined with a rule")
        if not (self.rules or self.report_to or self.report_only):
            raise ValueError(
                "there is no rule, so every instance would be classified and then deleted. "
                "Add --forward or a [[rule]]; or, for a node that forwards nothing, --report-to or --report-only"
            )
        return self


def read_settings(config_path: Path | None, options: Mapping[str, object], forwards: Sequence[str]) -> Settings:
    """Read and validate the settings. Raises UsageError if they are invalid.

    The `options` that are not None override the keys in `config_path`. Each of `forwards` (PHASE=AET@HOST:PORT) is
    appended to the file's rules.
    """
    file_values = _read_toml(config_path) if config_path else {}
    overrides = {key: value for key, value in options.items() if value is not None}
    if forwards and isinstance(rules := file_values.get("rule", []), list):
        overrides["rule"] = [*rules, *map(_parse_forward_option, forwards)]
    try:
        return Settings.model_validate(file_values | overrides)
    except ValidationError as error:
        raise UsageError(f"invalid settings: {_describe_validation_error(error.errors()[0])}") from None


def _read_toml(config_path: Path) -> dict[str, object]:
    """Parse the TOML file, and resolve its relative paths against the directory of `config_path`."""
    try:
        file_values = tomllib.loads(decode_text(read_bytes(config_path)))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{config_path} is not TOML: {error}") from None
    for table, keys in ((file_values, ["results"]), (file_values.get("tls"), Tls.model_fields)):
        if isinstance(table, dict):
            table |= {key: config_path.parent / table[key] for key in keys if isinstance(table.get(key), str)}
    return file_values


def _parse_forward_option(text: str) -> dict[str, str]:
    phase, has_destination, destination = text.partition("=")
    if not has_destination:
        raise UsageError(f"--forward expects PHASE=AET@HOST:PORT; got {text!r}")
    return {"phase": phase, "to": destination}


def _describe_validation_error(error: ErrorDetails) -> str:
    key = ", ".join(f"number {part + 1}" if isinstance(part, int) else part for part in error["loc"])
    causes = {
        "extra_forbidden": "there is no such key",
        "missing": "it is missing",
        "tuple_type": "expected a list; each rule begins with [[rule]]",
    }
    cause = causes.get(error["type"], error["msg"].removeprefix("Value error, "))
    return f"{key.replace(', number', '')}: {cause}" if key else cause
