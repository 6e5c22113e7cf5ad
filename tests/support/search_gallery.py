"""Making tests of faults that the example does not show, and of sound code that has preconditions."""

import inspect

import pytest

from tests.support import gallery
from tests.support.gallery import examine, marked_lines, statuses, summary


def op(forward, backward):
    """As `gallery.op`, with the names that `forward` gives its arguments."""
    apply = gallery.op(forward, backward)
    if inspect.isfunction(forward):
        context = inspect.Parameter("ctx", inspect.Parameter.POSITIONAL_ONLY)
        names = inspect.signature(forward).parameters.values()
        apply.__self__.forward.__signature__ = inspect.Signature([context, *names])
    return apply


def searched(build, **settings):
    return examine(build, **{"search": 200, **settings})


def errors(result):
    return [finding for finding in result.findings if finding.severity == "error"]


def coverage(result):
    return " ".join(note for note in result.notes if note.startswith("the search"))


def hidden(needs, code="wrong-gradient", *, budget=60, **settings):
    """Make a test of `build(bug)`: the example passes, the search fails it at a marked line, and its twin passes."""

    def decorate(build):
        @pytest.mark.parametrize("bug", [True, False], ids=["faulty", "mended"])
        def test(bug, seed):
            result = searched(lambda: build(bug), seed=seed, search=budget, **settings)
            assert statuses(result)["gradient"] == "pass", summary(result)
            if bug:
                assert [(f.code, f.evidence["needs"]) for f in errors(result)] == [(code, f"fails when {needs}")], (
                    summary(result)
                )
                assert errors(result)[0].locations[0].line in marked_lines(build), errors(result)[0].locations
            else:
                assert (result.verdict, statuses(result)["search"]) == ("pass", "pass"), summary(result)

        return test

    return decorate


def presumes(build):
    """Make a test of `build()`, which is right only for inputs like its example: the search fails none of its own."""

    def test(seed):
        result = searched(build, seed=seed, search=80)
        assert (result.verdict, statuses(result)["search"]) == ("pass", "pass"), summary(result)

    return test
