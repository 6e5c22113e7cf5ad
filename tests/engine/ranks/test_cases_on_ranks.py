"""Case files with `RANKS`."""

import os
import re

import jsonschema
import pytest

from gradcheck_cli._model.codes import CODES
from tests.support.paths import PROGRAMS
from tests.support.reports import SCHEMA

SOURCE = "".join(
    (PROGRAMS / "ranks" / f"{name}_on_ranks.py").read_text(encoding="utf-8") for name in ("programs", "dtensors")
)
# These take longest, and run only in the stricter pass: TEST_SEEDS=2 pytest tests/engine/ranks
SLOW = r"(?!)" if int(os.environ.get("TEST_SEEDS", "1")) > 1 else r"uneven|waived|second_order|detach|entry|view|shards"
NAMES = [name for name in re.findall(r"^def case_(\w+)", SOURCE, re.MULTILINE) if not re.search(SLOW, name)]
FAULTY = {name: code for name in NAMES for code in CODES if name.startswith(code.replace("-", "_"))}
BREAKDOWNS = """
    import ctypes, time
    from programs_on_ranks import Gather, dist, is_last, leaves
    from programs_on_ranks import case_sound_subgroups, case_timeout_skips_a_collective

    RANKS = 4

    def breaking(breakdown):
        def gather(x):
            if is_last():
                breakdown()
            return Gather.apply(x)

        return gather, leaves(3)

    def case_crash():
        return breaking(lambda: (print("last words", flush=True), ctypes.string_at(0)))

    def case_hang():
        return breaking(lambda: time.sleep(1000))

    from programs_on_ranks import case_sound_without_collectives
"""


@pytest.fixture
def cases(ranked):
    ranked.write("two.py", "from programs_on_ranks import *\nfrom dtensors_on_ranks import *\n\nRANKS = 2\n")
    finished = ranked.run("run", *(f"two.py::case_{name}" for name in NAMES), "--format", "json")
    jsonschema.validate(finished.report, SCHEMA)
    return {name.removeprefix("case_"): case for name, case in finished.cases.items()}


@pytest.mark.thorough
def test_each_case_on_two_ranks(cases):
    """One test, so that the ranks are started once however the tests are spread over processes."""
    errors = {name: [f for f in case["findings"] if f["severity"] != "waived"] for name, case in cases.items()}
    for name in NAMES:
        assert [finding["code"] for finding in errors[name]] == ([FAULTY[name]] if name in FAULTY else []), errors[name]
    sound = {name: cases[name] for name in NAMES if name not in FAULTY}
    assert [name for name, case in sound.items() if case["verdict"] != "pass"] == []
    for name, case in sound.items():
        (gradient,) = (check for check in case["checks"] if check["name"] == "gradient")
        assert gradient["sensitivity"] < 0.01, name
    first = {name: errors[name][0] for name in FAULTY}
    assert [name for name, finding in first.items() if name not in finding["locations"][0]["source"]] == []
    on_last = [name for name in FAULTY if name.endswith(("on_one_rank", "skips_a_collective", "of_an_output"))]
    assert {first[name]["evidence"]["rank"] for name in on_last} == {1}
    assert first["wrong_gradient_keeps_its_share"]["evidence"]["collectives"].startswith("all_gather in forward; none")
    assert "number of ranks" in first["wrong_gradient_is_summed_twice"]["hint"]
    assert 'replicated=("x", "output") added, the case passes' in first["wrong_gradient_undeclared"]["hint"]
    assert 'replicated=("output",) added, the case passes' in first["graph_cut_undeclared"]["hint"]
    assert "was tried" not in first["layout_dependent_reduces_a_clone"]["hint"]
    assert "added, the case passes" not in first["wrong_gradient_keeps_its_share"]["hint"]
    assert any('declare replicated=("output",)' in note for note in cases["sound_subgroups"]["notes"])


@pytest.mark.thorough
def test_four_ranks_go_on_after_a_skip_a_crash_and_a_hang(ranked):
    ranked.write("four.py", BREAKDOWNS)
    cases = ranked.run("run", "four.py", "--format", "json", "--timeout", "20", "--device", "sim").cases
    assert [case["verdict"] for case in cases.values()] == ["pass", "fail", "fail", "fail", "pass"]
    (skip,), (crash,), (hang,) = (case["findings"] for case in cases.values() if case["findings"])
    assert [(one["code"], one["evidence"]["rank"]) for one in (skip, crash, hang)] == [
        ("timeout", 3),
        ("crash", 3),
        ("timeout", 3),
    ]
    for finding, line in ((crash, 16), (hang, 19)):
        own, others = finding["locations"][:2]
        assert own["line"] == line and "all_gather" in others["source"]
        assert others["role"] == "ranks 0, 1 and 2 waited here"
    assert "[rank 3] last words" in cases["case_crash"]["output"]


@pytest.mark.usefixtures("patches")
@pytest.mark.thorough
def test_no_patch_is_searched_for_while_ranks_wait_for_each_other(ranked):
    ranked.write(
        "off.py",
        """
        from gradcheck_cli import Case
        from programs_on_ranks import Gather, leaves

        RANKS = 2

        def case_off():
            return Case(lambda x: Gather.apply(x) * 1.5, leaves(3), reference=Gather.apply)
        """,
    )
    (case,) = ranked.run("run", "off.py", "--format", "json", "--timeout", "60").cases.values()
    assert [finding["code"] for finding in case["findings"]] == ["wrong-output"]
