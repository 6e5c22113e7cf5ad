"""What the ranks send each other, and how their outcomes become one."""

import types

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gradcheck_cli._engine.ranks import link
from gradcheck_cli._model.declarations import is_named
from gradcheck_cli._model.ranks import ARRIVED_BY, as_waiting, merged
from gradcheck_cli._model.records import CheckStatus, Finding, Location, Outcome
from gradcheck_cli._model.settings import UsageError
from gradcheck_cli._wire.messages import Source
from gradcheck_cli._worker.importing import ranks_of

DTYPES = (torch.float64, torch.bfloat16, torch.complex64, torch.int64, torch.bool)


def at(line):
    return (Location("train.py", line, "here"),)


def found(code, line, **evidence):
    return Outcome(findings=(Finding(code, "it is so", "", at(line), evidence),), broke_off=code == "non-finite")


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(
    st.lists(st.tuples(st.lists(st.integers(0, 3), max_size=3), st.sampled_from(DTYPES)), max_size=3),
    st.integers(1, 64),
)
def test_a_message_arrives_whole_in_chunks_of_any_size_and_leaves_no_key(forms, chunk):
    tensors = [
        (9 * torch.randn(shape)).to(dtype).conj().permute(*range(len(shape))[::-1] or [[]]) for shape, dtype in forms
    ]
    finding, store = found("crash", 3, index=(1, 2), value=float("inf")).findings[0], torch.distributed.HashStore()
    sender, receiver = (link.Link(store, "test", rank, (0, 1)) for rank in (0, 1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(link, "CHUNK_BYTES", chunk)
        sender.send([1], {"tensors": tensors, "finding": finding})
        message = receiver.receive(0)
    torch.testing.assert_close(message["tensors"], tensors, rtol=0, atol=0)
    assert message["finding"] == finding and store.num_keys() == 0


def test_a_pattern_names_a_value_or_all_inside_it():
    names = ("output", "output[0]", "output[10]", "outputs", "norm.weight", "up.weight")
    matched = {p: [name for name in names if is_named(name, p)] for p in ("output", "output[0]", "norm", "*.weight")}
    assert matched == {
        "output": ["output", "output[0]", "output[10]"],
        "output[0]": ["output[0]"],
        "norm": ["norm.weight"],
        "*.weight": ["norm.weight", "up.weight"],
    }


@pytest.mark.parametrize("value", [0, 65, 2.0, "2", True])
def test_a_bad_number_of_ranks_is_refused(value):
    with pytest.raises(UsageError, match=r"RANKS in f\.py .* from 1 to 64"):
        ranks_of(types.SimpleNamespace(RANKS=value), Source("f.py"))


def test_a_list_called_ranks_is_the_files_own():
    assert ranks_of(types.SimpleNamespace(RANKS=[1, 2, 3]), Source("f.py")) is None


def test_one_fault_on_several_ranks_is_reported_once():
    outcome = merged({0: Outcome(), 1: found("graph-cut", 5), 2: found("graph-cut", 5)})
    assert [(f.message, f.evidence["rank"]) for f in outcome.findings] == [("on ranks 1 and 2, it is so", 1)]


@pytest.mark.parametrize(
    "later", [{"step": 4, "op": "the optimiser step"}, {"step": 3, "op": "", ARRIVED_BY: "gather"}]
)
def test_a_nan_is_charged_to_the_rank_where_it_began(later):
    outcome = merged({0: found("non-finite", 9, **later), 1: found("non-finite", 5, step=3, op="log")})
    assert [(f.evidence["rank"], f.locations[0].line) for f in outcome.findings] == [(1, 5)]


def test_a_rank_that_waited_is_a_fault_only_if_nothing_else_explains_it():
    waited = Outcome(findings=(as_waiting(at(7)),))
    assert [finding.code for finding in merged({0: waited, 1: found("non-finite", 5)}).findings] == ["non-finite"]
    assert merged({0: waited, 1: Outcome(broke_off=True)}).findings == ()
    (finding,) = merged({0: waited, 1: Outcome()}).findings
    assert (finding.message, finding.locations[0].line) == ("rank 1 ended while rank 0 waited", 7)


def test_a_doubt_on_one_rank_outweighs_a_pass_on_another():
    statuses = ("pass", "inconclusive", "skipped")
    outcome = merged({rank: Outcome((CheckStatus("gradient", status),)) for rank, status in enumerate(statuses)})
    assert [check.status for check in outcome.checks] == ["inconclusive"]
