"""Most steps of a long run are only skimmed, and what goes wrong in one of them still gets its line."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradcheck_cli._engine.trace import pace, tape
from gradcheck_cli._engine.trace.pace import TraceSchedule
from tests.support.gallery import assert_clean, summary
from tests.support.training_faults import FAULTS
from tests.support.training_idioms import IDIOMS
from tests.support.training_scripts import assert_first_at

pytestmark = pytest.mark.filterwarnings("ignore")

# The same ops run at every step, so nothing wakes the trace. Only the values change, at step 45.
LOOP = """
for step, (x, y) in enumerate(batches(48)):
    late = float(BUG and step == 45)
    {}
"""
LATE = {
    "forward": ("log makes NaN", "out = (model(x).exp() - 9 * late).log()  # <-", "update((2 * out).relu_().mean())"),
    "data": ("div makes", "x = x / (1 - late)  # <-", "update(F.cross_entropy(model(x), y))"),
    "a write": ("assignment", "x[2, 1] = np.log(1 - 2 * late)  # <-", "update(F.cross_entropy(model(x), y))"),
    "backward": ("backward of sqrt", "out = (model(x).exp() * (1 - late)).sqrt()  # <-", "update(out.mean())"),
    "inside a composite op": (
        "backward of pow",
        "out = torch.pow(model(x).exp() * (1 - late), 0.5).view(-1)  # <-",
        "update(out.mean())",
    ),
    "masked out of the loss": (
        "sqrt makes NaN",
        "x = (x.abs() - 9 * late * (torch.arange(5)[:, None] == 0)).sqrt()  # <-",
        "update(head(body[0](x))[1:].mean())",
    ),
    "a checkpoint": (
        "backward of sqrt",
        "root = lambda h: (h.exp() * (1 - late)).sqrt()  # <-",
        "update(torch.utils.checkpoint.checkpoint(root, model(x), use_reentrant=True).mean())",
    ),
    "overflow": ("overflows", "out = model(x) * 1e-30  # <-", "update((out * (1 + 1e30 * late) * 1e20).mean())  # <-"),
}


@pytest.fixture
def skimmed(monkeypatch):
    """For each round, whether it was skimmed to its end."""
    rounds, original = [], TraceSchedule.next_round
    monkeypatch.setattr(
        TraceSchedule, "next_round", lambda self, steps: (rounds.append(self.skims), original(self, steps))
    )
    return rounds


@pytest.mark.parametrize("entries", [tape.MAX_ENTRIES, 1], ids=["on the tape", "released"])
@pytest.mark.parametrize("name", LATE)
def test_a_nan_in_a_skimmed_step(diagnose, skimmed, monkeypatch, name, entries):
    monkeypatch.setattr(tape, "MAX_ENTRIES", entries)
    words, *lines = LATE[name]
    result = diagnose(LOOP.format("\n    ".join(lines)), "bug")
    assert_first_at(result, "non-finite", diagnose.marked)
    assert words in result.findings[0].message and result.findings[0].evidence["step"] == 45, summary(result)
    assert all(skimmed[40:])


def test_a_nan_at_step_5000(diagnose, skimmed):
    result = diagnose("""
        opt = torch.optim.SGD([weight := torch.ones(2, requires_grad=True)], lr=1e-5)
        for step in range(5010):
            update((weight * (step != 5000)).sqrt().sum())  # <-
        """)
    assert_first_at(result, "non-finite", diagnose.marked)
    assert result.findings[0].evidence["step"] == 5000
    assert skimmed[-1] and sum(skimmed) > 0.97 * len(skimmed)


@pytest.mark.parametrize(
    ("code", "lines"),
    [
        ("index-range", ["update(F.cross_entropy(model(x), y + 3 * int(late)))  # <-"]),
        ("inplace-modified", ["out = model(x).exp()", "late and out.add_(1)  # <-", "update(out.mean())"]),
        (
            "inplace-modified",
            ["out = model(x).exp()", "(out if late else 1 * out).add_(1)  # <-", "update(out.mean())"],
        ),
        ("shape-mismatch", ["out = model(x[: 5 - 4 * int(late)]).squeeze()", "update(F.cross_entropy(out, y))  # <-"]),
        (
            "graph-reused",
            ["out = out if late else model(x)", "opt.zero_grad(), out.exp().mean().backward(), opt.step()  # <-"],
        ),
    ],
)
def test_an_error_in_a_skimmed_step(diagnose, code, lines):
    result = diagnose(LOOP.format("\n    ".join(lines)), "bug")
    assert [finding.code for finding in result.findings] == [code], summary(result)
    assert {place.line for place in result.findings[0].locations} & set(diagnose.marked)


def test_a_line_that_first_runs_late_wakes_the_trace(diagnose):
    body = """
        for step, (x, y) in enumerate(batches(52)):
            loss = F.cross_entropy(logits := model(x), y)
            if step >= 45:
                loss = loss + (logits.var().detach() if BUG else logits.var())  # <-
            update(loss)
        """
    assert_first_at(diagnose(body, "bug"), "graph-cut", diagnose.marked)
    assert_clean(diagnose(body))


@pytest.fixture
def hasty(monkeypatch):
    """Every other pair of rounds is skimmed, whatever happens in them."""

    def next_round(self, steps):
        self._rounds += 1
        self.skims = self._rounds % 4 in (1, 2)
        self.is_whole = not self.skims

    monkeypatch.setattr(TraceSchedule, "next_round", next_round)
    monkeypatch.setattr(TraceSchedule, "wake", lambda self: None)


@pytest.mark.parametrize("name", sorted(IDIOMS.keys() - {"workers"}))
def test_idioms_stay_quiet_across_skimmed_rounds(diagnose, hasty, name):
    assert_clean(diagnose(IDIOMS[name]))


def test_a_function_is_still_checked_in_skimmed_rounds(diagnose, monkeypatch):
    monkeypatch.setattr(pace, "FIRST_STEPS", 1)
    monkeypatch.setattr(pace, "GROWTH", 0.01)
    assert_first_at(diagnose(FAULTS["wrong after step 20"][1], "bug"), "wrong-gradient", diagnose.marked)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(rounds_per_step=st.integers(1, 40), sizes=st.integers(1, 5000))
def test_the_traced_share_falls_however_the_loop_runs(rounds_per_step, sizes):
    clock, traced = TraceSchedule(), []
    for number in range(20_000):
        if ("linear", None, size := number * 7919 % sizes) not in clock.known:
            clock.meet("linear", None, size)
        traced.append(not clock.skims)
        clock.next_round(number // rounds_per_step)
    assert all(traced[: pace.FIRST_STEPS]) and 0 < sum(traced[10_000:]) < 0.07 * 10_000
