"""Which calls of a Function are checked."""

from hypothesis import given, settings
from hypothesis import strategies as st

from gradcheck_cli._engine.trace.schedule import CallKind, Schedule


def kind(length, *switches):
    return CallKind(switches, (), None, ((length,),), ())


def test_the_same_call_is_checked_ever_more_rarely():
    schedule = Schedule()
    due = [n for n in range(10_000) if schedule.is_due(kind(8))]
    assert due[:3] == [0, 1, 2] and due[-1] > 7000 and len(due) < 50


def test_a_new_mode_is_checked_however_late_it_comes():
    schedule = Schedule(repeats=False)
    assert sum(schedule.is_due(kind(8, "mean")) for _ in range(1000)) == 1
    assert schedule.is_due(kind(8, "sum"))


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.lists(st.integers(1, 5000), min_size=1, max_size=400))
def test_the_checked_lengths_span_those_that_were_seen(lengths):
    schedule = Schedule()
    checked = [length for length in lengths if schedule.is_due(kind(length))]
    assert 1.25 * max(checked) >= max(lengths) and min(checked) <= 1.25 * min(lengths)


def costly_checks(per_step, steps):
    """Return the step and the layer of each check, and whether it is a glance."""
    schedule, checks = Schedule(), []
    for step in range(steps):
        due = [(step, layer, schedule.is_glance) for layer in range(per_step) if schedule.is_due(kind(8))]
        for *_, is_glance in due:
            schedule.put_off_repeats(was_glance=is_glance)
        checks += due
    return checks


def test_glances_fill_the_gap_after_a_costly_check():
    assert costly_checks(1, 80) == [(0, 0, False), (2, 0, True), (8, 0, True), (24, 0, False), (74, 0, False)]


def test_costly_repeats_go_round_the_layers():
    assert {layer for step, layer, _ in costly_checks(3, 300) if step} == {0, 1, 2}
