"""Parses DICOMweb URLs, which are accepted wherever a path is."""

import re
from typing import NamedTuple, Self
from urllib.parse import urlsplit

from ct_phase.errors import UsageError

TOKEN_VARIABLE = "CT_PHASE_DICOMWEB_TOKEN"

_LEVELS = ("studies", "series", "instances")
_URL_PATTERN = re.compile(r"(.+?)(?:/studies(?:/([^/]+)(?:/series(?:/([^/]+)(?:/instances(?:/([^/]+))?)?)?)?)?)?/*")


class DicomWebUrl(NamedTuple):
    """The URL of a DICOMweb server, or of one of its studies, series or instances."""

    base_url: str
    study_uid: str | None = None
    series_uid: str | None = None
    instance_uid: str | None = None

    @classmethod
    def from_string(cls, text: str) -> Self:
        """Parse `text`. Raises UsageError if it lacks a valid host, or has credentials, a query or a fragment."""
        try:
            url = urlsplit(text)
            has_valid_host = url.hostname and url.port != 0
        except ValueError:
            has_valid_host = False
        if not has_valid_host:
            raise UsageError("a DICOMweb URL needs a valid host and port, as in https://pacs.example/dicom-web")
        if url.username or url.query or url.fragment:  # the URL is written to every record
            raise UsageError(
                f"a DICOMweb URL must have no credentials, query or fragment; put a token in {TOKEN_VARIABLE}"
            )
        match = _URL_PATTERN.fullmatch(url.geturl())
        assert match
        return cls(*match.groups())

    def __str__(self) -> str:
        return self.base_url + "".join(f"/{level}/{uid}" for level, uid in zip(_LEVELS, self[1:], strict=True) if uid)
