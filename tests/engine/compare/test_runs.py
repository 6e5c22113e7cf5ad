"""Two runs of a script, recorded in this process: where they part, and what leaves them the same."""

import contextlib
import gc
import os
import sys
from unittest import mock

import pytest

from gradcheck_cli import _engine
from gradcheck_cli._model.settings import Monitor, Settings, Side
from gradcheck_cli._runs import files, verdict
from tests.support.paths import PROGRAMS

pytestmark = pytest.mark.filterwarnings("ignore")

STEPS = 3


@pytest.fixture(scope="module")
def compare(tmp_path_factory):
    """Compare a script under some words with itself under others. Each base is recorded once."""
    bases = {}

    def record(script, words, base=None, disturbance=0.0):
        folder = str(tmp_path_factory.mktemp("run"))
        side = Side(folder, STEPS, base and base.path, disturbance)
        with pytest.MonkeyPatch.context() as patch, mock.patch.dict(os.environ):
            patch.chdir(folder)
            outcome = _engine.watch(str(PROGRAMS / "compare" / script), words.split(), Settings(side=side), Monitor())
        assert not outcome.findings
        vars(sys.modules["__main__"]).clear()  # or the next run would find this one's optimiser
        gc.collect()
        gc.freeze()
        return undo.enter_context(contextlib.closing(files.Recording(files.part_of(folder, 0))))

    def run(words, base_words="", script="rewrites.py"):
        if (script, base_words) not in bases:
            bases[script, base_words] = record(script, base_words)
        base = bases[script, base_words]
        changed, disturbed = record(script, words, base), None
        if verdict.needs_noise(base, changed):
            disturbed = record(script, words, base, verdict.rounding_of(base.header, changed.header))
        return verdict.judge(base, changed, disturbed, STEPS)

    with contextlib.ExitStack() as undo:
        gc.freeze()  # so that no run finds, or has to search, what other tests have left
        undo.callback(gc.unfreeze)
        yield run


HARMLESS = ["checkpoint", "accumulate", "reversed", "wrapped", "other-start", "bfloat16"]


@pytest.mark.parametrize("words", [*HARMLESS, " ".join(HARMLESS)])
def test_a_rewrite_is_the_same_run(compare, words):
    outcome = compare(words)
    assert [check.status for check in outcome.checks] == ["pass"], outcome
    assert len(outcome.gaps) == 6 and not any(gap.differs for gap in outcome.gaps)


@pytest.mark.parametrize(
    ("words", "cause", "step", "module"),
    [
        ("slope", "forward", 0, "blocks.1"),
        ("slope wrapped accumulate reversed", "forward", 0, "net.blocks.1"),
        ("slope bfloat16", "forward", 0, "blocks.1"),
        ("more-dropout", "forward", 0, None),
        ("accumulate mean-of-means", "loss", 0, None),
        ("penalty", "loss", 0, None),
        ("no-head", "step", 0, None),
        ("half-cut", "backward", 0, ""),
        ("clip", "gradient", 0, None),
        ("stale", "gradient", 1, None),
        ("faster", "step", 0, None),
    ],
)
def test_a_fault_is_found_at_its_stage(compare, words, cause, step, module):
    (finding,) = compare(words).findings
    assert (finding.code, finding.cause) == ("run-divergence", cause), finding
    assert (finding.evidence["step"], finding.evidence.get("module")) == (step, module), finding


def test_the_first_line_is_where_an_input_first_differs(compare):
    (finding,) = compare("slope").findings
    lines = (PROGRAMS / "compare" / "rewrites.py").read_text(encoding="utf-8").splitlines()
    assert lines[finding.locations[0].line - 1].endswith("# <- slope")


def test_a_plain_factor_is_said_to_be_one(compare):
    (finding,) = compare("faster").findings
    assert finding.evidence["factor"] == pytest.approx(2, rel=1e-3) and "updates are 2 times" in finding.message


def test_a_decay_that_is_as_small_as_a_few_roundings(compare):
    assert [finding.cause for finding in compare("slow no-decay", "slow").findings] == ["step"]
    assert [check.status for check in compare("slow fused", "slow").checks] == ["pass"]


def test_weights_that_only_one_side_ties(compare):
    (finding,) = compare("", "tied").findings
    assert "embed.weight and head.weight are one weight" in finding.message


@pytest.mark.parametrize(("words", "reason"), [("other-data", "other data"), ("one-more-dropout", "more places")])
def test_what_cannot_be_judged_is_no_fault(compare, words, reason):
    outcome = compare(words)
    assert not outcome.findings and outcome.checks[0].status == "inconclusive"
    assert reason in outcome.checks[0].reason


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("sdpa", None),
        ("checkpoint", None),
        ("sdpa checkpoint accumulate", None),
        ("sdpa checkpoint unscaled-attention", ("forward", "model.layers.1.self_attn")),
        ("accumulate mean-of-means", ("loss", None)),
    ],
)
def test_under_the_trainer(compare, words, expected):
    state = pytest.importorskip("accelerate.state")
    pytest.importorskip("transformers")
    try:
        outcome = compare(words, script="trainer.py")
    finally:
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()
    assert [(one.cause, one.evidence.get("module")) for one in outcome.findings] == [expected] * bool(expected), outcome
    assert outcome.checks[0].status == ("fail" if expected else "pass")
