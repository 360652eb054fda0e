import pytest

from ct_phase.records.matching import MatchKey, VolumeIdentity, VolumeMatcher

ALL_KEYS = (MatchKey.CONTENT, MatchKey.ID, MatchKey.SERIES, MatchKey.LOCATION, MatchKey.SCORES)


def build_row(volume_id, source="/x/ct", checksum=None, part_count=1, files="f", **values):
    stamp = f"{files}-location-0-{part_count}" + (f"-{checksum}" if checksum else "")
    return {"id": volume_id, "source": source, "stamp": stamp, "n_slices": 10} | values


def build_series(key, part_count, **values):
    return [
        build_row(f"{key}-{part}", checksum=key, part_count=part_count, series_uid="1.2", **values)
        for part in range(1, part_count + 1)
    ]


MATCH_CASES = {  # the previous row, the current rows, and the match's id, key, same content and same slice count
    "unchanged": (build_row("a-1", checksum="c"), [build_row("a-1", checksum="c")], ("a-1", "CONTENT", True, True)),
    "only an id": ({"id": "a-2"}, build_series("a", 2), ("a-2", "ID", None, None)),
    "copied": (
        build_row("a", checksum="c"),
        [build_row("b", "/y/other", "c", files="g")],
        ("b", "CONTENT", True, True),
    ),
    "overwritten": (build_row("a", checksum="c"), [build_row("a", checksum="d")], ("a", "ID", False, True)),
    "swapped": (
        build_row("a", "/x/1", "c"),
        [build_row("a", "/x/1", "d"), build_row("b", "/x/2", "c")],
        ("b", "CONTENT", True, True),
    ),
    "a duplicate, by its id": (
        build_row("a", checksum="c"),
        [build_row("b", checksum="c"), build_row("a", "/x/2", "c")],
        ("a", "CONTENT", True, True),
    ),
    "a duplicate, by its path": (
        build_row("a", "/x/2/ct", "c"),
        [build_row("b", "/y/1/ct", "c"), build_row("d", "/y/2/ct", "c")],
        ("d", "CONTENT", True, True),
    ),
    "ambiguous duplicates": (
        build_row("a", checksum="c"),
        [build_row("b", "/y/ct", "c"), build_row("d", "/z/ct", "c")],
        None,
    ),
    "a grown series": (build_series("a", 2)[1], build_series("b", 2, n_slices=12), ("b-2", "SERIES", False, False)),
    "a series with an additional pass": (build_series("a", 1)[0], build_series("b", 2), None),
    "an additional pass, by the scores": (
        build_series("a", 1, scores={"venous": 0.9})[0],
        [build_series("b", 2)[0], build_series("b", 2, scores={"venous": 0.9})[1]],
        ("b-2", "SERIES", False, True),
    ),
    "a stamp of release 0.3.0": (
        build_row("a-2", part_count=2, series_uid="1.2"),
        build_series("b", 2),
        ("b-2", "SERIES", None, True),
    ),
    "replaced in place": (build_row("a", checksum="c"), [build_row("b", checksum="d")], ("b", "LOCATION", False, True)),
    "another series at the same path": (
        build_series("a", 1)[0],
        [build_row("b", checksum="d", series_uid="1.3")],
        None,
    ),
    "only its name and scores": (
        build_row("a", scores={"venous": 0.9}),
        [build_row("b", "/y/ct", "c", scores={"venous": 0.9})],
        ("b", "SCORES", None, True),
    ),
}


@pytest.mark.parametrize(("previous", "current", "expected"), MATCH_CASES.values(), ids=MATCH_CASES)
def test_find_match_returns_expected_volume_and_key(previous, current, expected):
    match = VolumeMatcher(current).find_match(VolumeIdentity.from_row(previous), ALL_KEYS)
    assert (match and (match.volume["id"], match.key.name, *match[2:])) == expected
