"""Parsing and matching `--assume KIND:NAME`."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradcheck_cli._model.declarations import KINDS, declaration, declares, parse_declaration

names = st.from_regex(r"[a-z_]{1,6}(\[[0-9]\]|\.[a-z]{1,4}){0,2}", fullmatch=True)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.sampled_from(KINDS), st.lists(names, max_size=1), names)
def test_the_declaration_that_a_report_gives_is_one_that_applies(kind, functions, name):
    text = parse_declaration(f" {declaration(kind, functions, name)} ")
    assert declares([text], kind, functions, name)
    assert not any(declares([text], other, functions, name) for other in KINDS if other != kind)


@pytest.mark.parametrize(
    ("text", "applies"),
    [("a", True), ("Solve.a", True), ("Solve.*", True), ("Other.a", False), ("Solve.ab", False), ("Solve.b", False)],
)
def test_names(text, applies):
    assert declares([f"symmetric:{text}"], "symmetric", ["Solve"], "a") == applies


@pytest.mark.parametrize(
    ("text", "cause"), [("symetric:a", "symmetric"), ("unused", "names no input"), ("unused:a,unused:b", "several")]
)
def test_a_malformed_one_names_the_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_declaration(text)
