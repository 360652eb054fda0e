"""DICOM peers: the senders that may connect to the service, and the destinations that it forwards to."""

import ipaddress
import re
from dataclasses import dataclass
from typing import Self

WILDCARD_AE_TITLE = "*"

_AE_TITLE_PATTERN = r"(?! *$)[ -\[\]-~]{1,16}"  # printable ASCII without the backslash, and not only spaces (PS3.5 6.2)
_DESTINATION_PATTERN = re.compile(r"(?P<title>.+)@(?P<tls>tls://)?(?P<host>[\w.-]+|\[[\da-fA-F:]+\]):(?P<port>\d{1,5})")


@dataclass(frozen=True)
class Destination:
    """The address of a DICOM node that receives forwarded instances."""

    ae_title: str
    host: str
    port: int
    uses_tls: bool = False

    @classmethod
    def from_string(cls, text: str) -> Self:
        """Parse AET@HOST:PORT or AET@tls://HOST:PORT. Raises ValueError if `text` is invalid."""
        match = _DESTINATION_PATTERN.fullmatch(text.strip())
        if not (match and 0 < int(match["port"]) < 2**16):
            raise ValueError(f"{text!r} is not of the form AET@HOST:PORT or AET@tls://HOST:PORT")
        return cls(validate_ae_title(match["title"]), match["host"].strip("[]"), int(match["port"]), bool(match["tls"]))

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.ae_title}@{'tls://' * self.uses_tls}{host}:{self.port}"


@dataclass(frozen=True)
class Sender:
    """An allowlist entry: a calling AE title (or `*`) and the network that it may connect from."""

    ae_title: str
    network: ipaddress.IPv4Network | ipaddress.IPv6Network | None  # None allows any address

    @classmethod
    def from_string(cls, text: str) -> Self:
        """Parse AET, AET@ADDRESS or AET@NETWORK. Raises ValueError if `text` is invalid."""
        ae_title, has_address, address = text.strip().partition("@")
        if ae_title == WILDCARD_AE_TITLE and not has_address:
            raise ValueError("'*' alone would allow every sender; add an address, as in *@10.1.2.0/24")
        try:
            network = ipaddress.ip_network(address, strict=False) if has_address else None
        except ValueError:
            raise ValueError(f"{address!r} is not an IP address or a network, such as 10.1.2.0/24") from None
        return cls(validate_ae_title(ae_title), network)

    def has_address(self, address: str) -> bool:
        """Return whether the IP `address` is in `network`. An IPv4-mapped IPv6 address is treated as IPv4."""
        parsed_address = ipaddress.ip_address(address)
        return self.network is None or (getattr(parsed_address, "ipv4_mapped", None) or parsed_address) in self.network

    def matches_caller(self, ae_title: str, address: str) -> bool:
        return self.ae_title in (WILDCARD_AE_TITLE, ae_title) and self.has_address(address)


def validate_ae_title(text: str) -> str:
    """Return `text` without surrounding whitespace. Raises ValueError if it is not a valid AE title."""
    if not re.fullmatch(_AE_TITLE_PATTERN, text.strip()):
        raise ValueError(f"{text!r} is not an AE title, which has 1 to 16 ASCII characters and no backslash")
    return text.strip()
