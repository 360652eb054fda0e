"""The routing plan as a pure function, with a simulated classifier and no process."""

import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ct_phase.records.record import FORMAT_VERSION, KEYS, Record
from ct_phase.service.instances import find_latest_versions, format_file_name, get_instance_key
from ct_phase.service.routing import Retention, RoutingPolicy, plan_routing
from ct_phase.service.rules import Rule
from ct_phase.service.study_state import SeriesState, StudyState, Volume, merge_series
from ct_phase.utils.hashing import compute_digest

HOUR_S, WEEK_S = 3600, 7 * 24 * 3600
RETENTION_TIMES_S = {Retention.DECIDED: HOUR_S, Retention.UNDECIDED: WEEK_S}
# Each volume's phase and slice spacing, by series. Series "a" mixes two phases, and "b" and "c" tie for the best.
STUDY = {"a": [("arterial", 5), ("venous", 5)], "b": [("venous", 2)], "c": [("venous", 2)], "d": [(None, 5)]}
SLICE_COUNT = 6
INSTANCES = [
    f"{s}{part}.{i}" for s, volumes in STUDY.items() for part in range(len(volumes)) for i in range(SLICE_COUNT)
]


def build_rule(phase, ae_title, **keys):
    return Rule.model_validate({"phase": phase, "to": f"{ae_title}@127.0.0.1:104", **keys})


RULES = [
    build_rule("venous", "VENOUS"),
    build_rule("arterial", "ARTERIAL", copy=True),
    build_rule("venous", "BEST", volumes="best", covers="liver"),
    build_rule("review", "REVIEW"),
]


def build_volume(files, **values):
    defaults = {
        "id": compute_digest(sorted(map(get_instance_key, files))),
        "model": "m",
        "source": "s",
        "study": "study",
    }
    defaults |= {"study_uid": "1.2.3", "status": "ok", "label": "venous", "codes": [], "warnings": [], "part": 1}
    defaults |= {"coverage_mm": 300.0, "liver_coverage": "whole", "format_version": FORMAT_VERSION}
    return Volume(Record(dict.fromkeys(KEYS) | defaults | values), frozenset(files))


def classify_series(name, files):
    """Give complete volumes their true phase, and partial volumes a short coverage and a random phase and status."""
    volumes = []
    for part, (phase, spacing_mm) in enumerate(STUDY[name]):
        members = [file for file in files if file.startswith(f"{name}{part}")]
        values = {"label": phase, "status": "ok" if phase else "review", "slice_spacing_mm": spacing_mm}
        if len(members) < SLICE_COUNT:
            rng = random.Random(str(sorted(map(get_instance_key, members))))
            values |= {"label": rng.choice(["arterial", "venous"]), "status": rng.choice(["ok", "review"])}
            values |= {"coverage_mm": 20.0 * len(members), "liver_coverage": "part"}
        volumes += [build_volume(members, part=part + 1, **values)] if members else []
    return SeriesState(frozenset(files), tuple(volumes))


class Simulation:
    """A router simulation that executes plans on a set of file names instead of a spool."""

    def __init__(self, state_path):
        self.files, self.state_path, self.now_s = set(), state_path, 0.0
        self.deliveries, self.measured_phases, self._sequence = set(), set(), itertools.count()

    def receive_instance(self, instance):
        self.files.add(name := format_file_name(instance, next(self._sequence)))
        return name

    def route_study(self, can_wait, crashes=False):
        self.files = find_latest_versions(self.files)
        state = StudyState.from_file(self.state_path)
        changed = sorted({name[0] for name in state.find_unclassified_files(self.files)})
        classified = [classify_series(name, [f for f in self.files if f[0] == name]) for name in changed]
        for volume in (volume for series in classified for volume in series.volumes):
            if volume.record["status"] == "ok":
                self.measured_phases |= {(name, volume.record["label"]) for name in volume.files}
        policy = RoutingPolicy(RULES, RETENTION_TIMES_S)
        plan = plan_routing(merge_series(state, classified), self.files, policy, self.now_s, can_wait)

        assert sorted([*plan.retained_files, *plan.expired_files]) == sorted(self.files)
        self.deliveries |= {
            (name, transfer.destination.ae_title) for transfer in plan.transfers for name in transfer.files
        }
        if not crashes:
            plan.state.save_to_file(self.state_path)
            self.files -= plan.expired_files.keys()

    @property
    def delivered_instances(self):
        return {(get_instance_key(name), ae_title) for name, ae_title in self.deliveries}


def simulate_arrivals(state_path, order, events):
    """Receive and route the instances in `order`. `events` maps an index in `order` to the event that follows it."""
    simulation = Simulation(state_path)
    for index, instance in enumerate(order):
        simulation.receive_instance(instance)
        if event := events.get(index):
            simulation.now_s += 60
            simulation.route_study(can_wait=event != "long pause", crashes=event == "crash")
    simulation.route_study(can_wait=False)
    return simulation


@pytest.fixture(scope="module")
def create_state_path(tmp_path_factory):
    directory, counter = tmp_path_factory.mktemp("states"), itertools.count()
    return lambda: directory / f"{next(counter)}.json"


@pytest.fixture(scope="module")
def expected_deliveries(create_state_path):
    deliveries = simulate_arrivals(create_state_path(), INSTANCES, {}).delivered_instances
    assert {(instance[:2], ae_title) for instance, ae_title in deliveries} == {
        *(("a0", "ARTERIAL"), ("a1", "VENOUS"), ("b0", "VENOUS"), ("c0", "VENOUS"), ("b0", "BEST"), ("d0", "REVIEW"))
    }
    return deliveries


ARRIVAL_ORDERS = st.permutations(INSTANCES) | st.permutations(list(STUDY)).map(
    lambda names: sorted(INSTANCES, key=lambda instance: names.index(instance[0]))
)


def draw_events(*kinds):
    return st.dictionaries(st.integers(0, len(INSTANCES)), st.sampled_from(kinds), max_size=12)


@settings(max_examples=150)
@given(
    order=ARRIVAL_ORDERS,
    resent=st.lists(st.sampled_from(INSTANCES), max_size=4),
    events=draw_events("pause", "long pause", "crash"),
)
def test_no_instance_is_omitted_or_delivered_unclassified(
    create_state_path, expected_deliveries, order, resent, events
):
    simulation = simulate_arrivals(create_state_path(), [*resent, *order], events)
    latest_deliveries = {
        (get_instance_key(name), ae_title) for name, ae_title in simulation.deliveries if name in simulation.files
    }
    assert latest_deliveries >= expected_deliveries
    phases = {"VENOUS": "venous", "BEST": "venous", "ARTERIAL": "arterial"}
    assert {
        (name, phases[ae_title]) for name, ae_title in simulation.deliveries if ae_title != "REVIEW"
    } <= simulation.measured_phases


@settings(max_examples=150)
@given(order=ARRIVAL_ORDERS, events=draw_events("pause", "crash"))
def test_short_pauses_and_restarts_do_not_change_destinations(create_state_path, expected_deliveries, order, events):
    deliveries = simulate_arrivals(create_state_path(), order, events).delivered_instances
    # A volume may be delivered as the best one before a better volume arrives, and a delivery cannot be revoked.
    assert deliveries >= expected_deliveries and {ae_title for _, ae_title in deliveries - expected_deliveries} <= {
        "BEST"
    }


def plan_volume(rules, age_s=0, can_wait=False, **values):
    files = frozenset(format_file_name(key, index) for index, key in enumerate("xy"))
    state = StudyState((SeriesState(files, (build_volume(files, **values),)),))
    policy = RoutingPolicy(rules, RETENTION_TIMES_S)
    plan = plan_routing(state, files, policy, 0, can_wait)
    return plan_routing(plan.state, files, policy, age_s, can_wait) if age_s else plan


VENOUS_RULE, LIVER_RULE, REVIEW_RULE = RULES[0], RULES[2], RULES[3]
RETENTION_CASES = {
    "forwarded": ([VENOUS_RULE], {}, True, "decided"),
    "of another phase": ([VENOUS_RULE], {"label": "delayed"}, False, "decided"),
    "not CT": ([VENOUS_RULE], {"status": "skipped", "codes": ["not_ct"], "coverage_mm": None}, False, "decided"),
    "in review": ([VENOUS_RULE], {"status": "review"}, False, "undecided"),
    "forwarded for review": ([REVIEW_RULE], {"status": "review"}, True, "decided"),
    "a fragment, forwarded for review": (
        [REVIEW_RULE],
        {"status": "skipped", "codes": ["too_few_slices"]},
        True,
        "undecided",
    ),
    "short, of another phase": ([VENOUS_RULE], {"label": "arterial", "coverage_mm": 75.0}, False, "undecided"),
    "without the required anatomy": ([LIVER_RULE], {"liver_coverage": "part"}, False, "undecided"),
    "crashed": ([VENOUS_RULE], {"status": "error", "codes": ["crashed"]}, False, "unreadable"),
    "an internal error": ([VENOUS_RULE], {"status": "error", "codes": ["internal_error"]}, False, "unreadable"),
}


@pytest.mark.parametrize(
    ("rules", "values", "is_forwarded", "retention"), RETENTION_CASES.values(), ids=RETENTION_CASES
)
def test_retention_depends_on_status_and_rules(rules, values, is_forwarded, retention):
    plan = plan_volume(rules, **values)
    assert (bool(plan.transfers), set(plan.retained_files.values())) == (is_forwarded, {retention})
    has_expired = [bool(plan_volume(rules, age_s, **values).expired_files) for age_s in (HOUR_S - 1, HOUR_S, WEEK_S)]
    assert has_expired == [False, retention == "decided", retention != "unreadable"]


@pytest.mark.parametrize("values", [{"coverage_mm": 150.0}, {"codes": ["uneven_spacing"]}, {"liver_coverage": "part"}])
def test_possibly_incomplete_series_is_deferred(values):
    plan = plan_volume([VENOUS_RULE], can_wait=True, **values)
    assert (plan.transfers, plan.new_records, plan.report_volumes) == ([], [], [])
    assert set(plan.retained_files.values()) == {"waiting"}


def test_chest_series_is_not_deferred_after_next_series_starts():
    chest, abdomen = frozenset({"a-1.dcm"}), frozenset({"b-2.dcm"})
    series = (
        SeriesState(chest, (build_volume(chest, liver_coverage="part"),)),
        SeriesState(abdomen, (build_volume(abdomen),)),
    )
    plan = plan_routing(StudyState(series), chest | abdomen, RoutingPolicy([VENOUS_RULE], RETENTION_TIMES_S), 0, True)
    assert [transfer.files for transfer in plan.transfers] == [["a-1.dcm"], ["b-2.dcm"]]
