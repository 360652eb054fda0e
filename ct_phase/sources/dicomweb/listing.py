"""Lists a server's CT series, and checks that the list is complete.

Some servers cap a search without a warning: Orthanc's LimitFindResults ends the paging early. So a list counts as
complete only if a broader search returns more results, or if it agrees with the server's counts of series and
instances.
"""

from collections import Counter
from contextlib import suppress
from http import HTTPStatus
from typing import NamedTuple

from ct_phase.formats.dicom.generated_uids import is_generated_uid
from ct_phase.sources.dicomweb.client import JSON_MEDIA_TYPES, JsonDataset, RequestError, RetryPolicy, send_request
from ct_phase.sources.dicomweb.metadata import count_instances
from ct_phase.sources.dicomweb.search import (
    IGNORES_OFFSET,
    SearchResult,
    get_count,
    get_text,
    get_uid,
    has_match_at_offset,
    search_all_pages,
)
from ct_phase.sources.dicomweb.urls import DicomWebUrl
from ct_phase.sources.study_dates import DateRange

_SERIES_COUNT_KEYWORD, _INSTANCE_COUNT_KEYWORD = "NumberOfStudyRelatedSeries", "NumberOfSeriesRelatedInstances"
# Numeric tags, because not every server accepts keywords here: StudyInstanceUID, StudyDate, Modality and the instance
# count.
_SERIES_FIELDS = {"includefield": ["0020000D", "00080020", "00080060", "00201209"]}
_STUDY_FIELDS = {"includefield": ["00080061", "00201206"]}  # ModalitiesInStudy, and the series count


class SeriesListing(NamedTuple):
    """The CT series that a server lists."""

    instance_counts: dict[DicomWebUrl, int]  # by series; 0 if unknown
    truncation_reason: str | None  # why the server may have more


def list_ct_series(url: DicomWebUrl, study_dates: DateRange | None) -> SeriesListing:
    """List the CT series of the server, study or series at `url`. Raises UnreadableError if the search fails.

    Series that the service generated are excluded, unless `url` names one.
    """
    lister = _SeriesLister(url, study_dates)
    if url.series_uid:
        lister.add_study_series(url.study_uid or "", {"SeriesInstanceUID": url.series_uid})
        truncation_reason = None
    else:
        truncation_reason = lister.list_study(url.study_uid) if url.study_uid else lister.list_server()
    counts = {
        series: get_count(match, _INSTANCE_COUNT_KEYWORD) or count_instances(series)
        for series, match in lister.matches.items()
        if _is_ct(match)
        and not (study_dates and study_dates.is_date_outside(get_text(match, "StudyDate")))
        and (
            series == url._replace(instance_uid=None)
            if url.series_uid
            else not is_generated_uid(series.series_uid or "")
        )
    }
    return SeriesListing(counts, truncation_reason)


def is_series_deleted(source: str) -> bool:
    """Return whether the server reports no series at the URL `source`, or the service generated that series."""
    series = DicomWebUrl.from_string(source)
    if is_generated_uid(series.series_uid or ""):
        return True
    try:
        send_request(f"{series}/metadata", JSON_MEDIA_TYPES, retry=RetryPolicy.ONCE)
    except RequestError as error:
        return error.status_code in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE)
    return False


class _SeriesLister:
    """A collector of series search `matches`. Each `list_` method returns why they may be incomplete, or None."""

    def __init__(self, url: DicomWebUrl, study_dates: DateRange | None) -> None:
        self.matches: dict[DicomWebUrl, JsonDataset] = {}
        self._base_url, self._study_dates = url.base_url, study_dates
        self._date_query = {"StudyDate": str(study_dates)} if study_dates else {}
        self._max_match_count = 0  # a lower bound on the server's result cap

    def list_server(self) -> str | None:
        query = {"Modality": "CT", **self._date_query}
        try:
            series = self._add_matches(self._search_resource("series", query | _SERIES_FIELDS))
        except RequestError as error:
            if not error.is_specific_to_request:
                raise
            return self._list_by_study(self._search_resource("studies", self._date_query | _STUDY_FIELDS), query)
        # The result was not capped if the unfiltered search is longer, as in any archive with another modality.
        if not series.truncation_reason and (
            not series.matches or has_match_at_offset(f"{self._base_url}/series", {}, len(series.matches))
        ):
            return None
        try:
            studies = self._search_resource("studies", self._date_query | _STUDY_FIELDS, RetryPolicy.ONCE)
        except RequestError:
            return series.truncation_reason or self._check_instance_total(query)
        listed_count = self._count_ct_series()
        truncation_reason = self._list_by_study(studies, query)
        is_truncated = series.truncation_reason or self._count_ct_series() > listed_count
        if is_truncated and len(studies.matches) >= len(series.matches):  # the list of studies has reached the cap too
            return (
                truncation_reason or series.truncation_reason or f"it returns at most {len(series.matches):,} results"
            )
        return truncation_reason

    def list_study(self, study_uid: str) -> str | None:
        series_count = None
        with suppress(RequestError):
            studies = self._search_resource(
                "studies", {"StudyInstanceUID": study_uid} | _STUDY_FIELDS, RetryPolicy.ONCE
            ).matches
            counts = (
                get_count(match, _SERIES_COUNT_KEYWORD)
                for match in studies
                if get_uid(match, "StudyInstanceUID") == study_uid
            )
            series_count = next(counts, None)
        return self._list_series_of_study(study_uid, series_count)

    def add_study_series(self, study_uid: str, query: dict[str, str]) -> SearchResult:
        result = self._search_resource(f"studies/{study_uid}/series", query | _SERIES_FIELDS)
        matches = [match for match in result.matches if get_uid(match, "StudyInstanceUID") in (study_uid, "")]
        return self._add_matches(result._replace(matches=matches), study_uid)

    def _list_by_study(self, studies: SearchResult, query: dict[str, str]) -> str | None:
        """List the series of each CT study in `studies` that is not completely listed yet.

        ModalitiesInStudy is not in the query, because Orthanc applies it after its cap, which hides the cap.
        """
        listed_counts = Counter(series.study_uid for series in self.matches)
        truncation_reasons = []
        for match in studies.matches:
            study_uid, series_count = get_uid(match, "StudyInstanceUID"), get_count(match, _SERIES_COUNT_KEYWORD)
            may_have_ct = "CT" in (get_text(match, "ModalitiesInStudy").upper() or "CT").split("\\")
            is_in_range = not (self._study_dates and self._study_dates.is_date_outside(get_text(match, "StudyDate")))
            if may_have_ct and is_in_range and listed_counts[study_uid] != series_count:
                truncation_reasons.append(self._list_series_of_study(study_uid, series_count))
        if len(studies.matches) >= self._max_match_count:  # no longer result proves that this one is below the cap
            truncation_reasons.append(studies.truncation_reason or self._check_instance_total(query))
        elif studies.truncation_reason != IGNORES_OFFSET:
            truncation_reasons.append(studies.truncation_reason)
        return next(filter(None, truncation_reasons), None)

    def _list_series_of_study(self, study_uid: str, series_count: int | None) -> str | None:
        series = self.add_study_series(study_uid, {})
        if series_count is None:
            return series.truncation_reason
        if len(series.matches) < series_count:
            return f"it lists {len(series.matches):,} of the {series_count:,} series of a study"
        return None

    def _check_instance_total(self, query: dict[str, str]) -> str | None:
        """Compare the instance total of the listed series with an instance search, which has a separate cap or none."""
        counts = [get_count(match, _INSTANCE_COUNT_KEYWORD) for match in self.matches.values() if _is_ct(match)]
        if not counts or None in counts:
            return None
        url, instance_total = f"{self._base_url}/instances", sum(filter(None, counts))
        if has_match_at_offset(url, query, instance_total):
            return f"it has more CT instances than the {instance_total:,} of the series that it lists"
        if has_match_at_offset(url, query, instance_total - 1) is False and has_match_at_offset(url, query, 0):
            return "it caps its search for instances, so it may cap the others too"
        return None

    def _count_ct_series(self) -> int:
        return sum(map(_is_ct, self.matches.values()))

    def _search_resource(self, resource: str, query: dict, retry: RetryPolicy = RetryPolicy.ALWAYS) -> SearchResult:
        result = search_all_pages(f"{self._base_url}/{resource}", query, retry)
        self._max_match_count = max(self._max_match_count, len(result.matches))
        return result

    def _add_matches(self, result: SearchResult, study_uid: str | None = None) -> SearchResult:
        for match in result.matches:
            series = DicomWebUrl(
                self._base_url, study_uid or get_uid(match, "StudyInstanceUID"), get_uid(match, "SeriesInstanceUID")
            )
            if not (series.study_uid and series.series_uid):
                raise RequestError("the server's response is not a list of series", HTTPStatus.OK)
            self.matches[series] = match
        return result


def _is_ct(match: JsonDataset) -> bool:
    return get_text(match, "Modality").upper() in ("CT", "")
