"""Reads the DICOM tags that a user requests by keyword. Patient tags reach an output table only through here."""

import difflib
import warnings
from collections.abc import Iterable, Sequence

from pydicom.datadict import dictionary_VR, keyword_dict

from ct_phase.errors import UsageError
from ct_phase.formats.dicom.tags import Tags
from ct_phase.scans.scan import Origin
from ct_phase.sources.registry import find_source

_TEXT_VRS = ("AE", "AS", "CS", "DA", "DS", "DT", "IS", "LO", "LT", "PN", "SH", "ST", "TM", "UC", "UI", "UR", "UT")
_INTEGER_VRS, _DOUBLE_VR = ("US", "UL"), "FD"


def resolve_keywords(names: Iterable[str]) -> list[str]:
    """Return the distinct standard keywords for `names`, which are case-insensitive and may be comma-separated.

    Raises UsageError for an unknown keyword, or for one whose value representation is not text, US, UL or FD.
    """
    keywords_by_lowercase = {keyword.lower(): keyword for keyword in keyword_dict if keyword}
    keywords = []
    for name in filter(None, (part.strip() for text in names for part in text.split(","))):
        if (keyword := keywords_by_lowercase.get("".join(filter(str.isalnum, name.lower())))) is None:
            hints = [
                f"; did you mean {keywords_by_lowercase[match]}?"
                for match in difflib.get_close_matches(name.lower(), keywords_by_lowercase)
            ]
            raise UsageError(f"{name!r} is not a DICOM keyword{hints[0] if hints else ', such as PatientID'}")
        if dictionary_VR(keyword) not in (*_TEXT_VRS, *_INTEGER_VRS, _DOUBLE_VR):
            raise UsageError(f"{keyword} cannot be a column: its value representation is not text, US, UL or FD")
        keywords.append(keyword)
    return list(dict.fromkeys(keywords))


def is_keyword(name: str) -> bool:
    return name in keyword_dict


def read_tags(origin: Origin, keywords: Sequence[str]) -> dict[str, str | None]:
    """Return the values of `keywords` in the first file of `origin`.

    A missing tag is None. All are None if the file is not DICOM or cannot be read.
    """
    if not (keywords and origin.instance_uids):
        return dict.fromkeys(keywords)
    try:
        with warnings.catch_warnings(action="ignore"):
            tags = find_source(origin.source).read_tags(origin.files[0])
            return {keyword: _format_tag_value(tags, keyword) for keyword in keywords}
    except Exception:  # the volume's record reports the read error
        return dict.fromkeys(keywords)


def _format_tag_value(tags: Tags, keyword: str) -> str | None:
    vr = dictionary_VR(keyword)
    if vr in _TEXT_VRS:
        return tags.get_text(keyword) or None
    value = tags.get_double(keyword) if vr == _DOUBLE_VR else tags.get_unsigned(keyword)
    return None if value is None else str(value)
