"""The five writers, on records made for the purpose."""

import json
import math
import re
from dataclasses import fields, replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from rich.cells import cell_len

from gradcheck_cli._model.records import (
    CheckStatus,
    Comparison,
    Finding,
    Location,
    Outcome,
    Picture,
    Result,
    TensorSummary,
)
from gradcheck_cli._report import WRITERS, text
from gradcheck_cli._report.page import Page
from gradcheck_cli._report.record import Report
from gradcheck_cli._wire.messages import encode, to_outcome
from tests.support.reports import SCHEMA

ENVIRONMENT = {"torch": "2.14.1", "device": "cpu", "seed": 0}
HOSTILE = "[/bold] <b>&\x00\x1b[2J ]]> \n::warning::größe 形状 \r ##[error]x \u202e \udc80 %0A </pre><script>"

PICTURE = Picture(
    "the gradient of x",
    "dim 0",
    "dim 1",
    analytic=((1.0, 2.0, 0.41), (1.0, math.nan, 3.0)),
    numeric=((1.0, 2.0, 0.82), (1.0, math.nan, 6.0)),
    wrong=((False, False, True), (False, False, True)),
    curve=((1e-6, 0.41), (1e-4, 0.41), (1e-2, 0.0)),
)
FINDING = Finding(
    "wrong-gradient",
    "the gradient of x is 0.5 times what it should be",
    "Look for a missing constant factor of 2.",
    (Location("losses.py", 17, "Swish.backward returns it here", "        return grad * slope"),),
    {"input": "x", "index": (0, 2), "analytic": 0.41, "numeric": 0.82, "bound": 2.04e-10},
    cause="scaled",
    picture=PICTURE,
)
TENSORS = (
    TensorSummary("input", "x", (2, 3), "float32", "cpu", -1.5, 2.0),
    TensorSummary("gradient", "x", (2, 3), "float32", "cpu", 0.0, math.inf),
)
CHECKS = (CheckStatus("gradient", "pass", None, "float64", 3e-9), CheckStatus("reference", "skipped", "none given"))
COMPARISONS = (Comparison("gradient", "x", 1.2e-7, 4e-8, (1, 2)),)


def result(name, verdict, **details):
    return Result(f"losses.py::{name}", "losses.py", name, verdict, 0.08, **details)


FAILED = result("case_swish", "fail", findings=(FINDING,), tensors=TENSORS, output="step 1\n")
PASSED = result("case_tanh", "pass", checks=CHECKS, comparisons=COMPARISONS, notes=("TF32 was off",))
UNSURE = result(
    "case_sparse", "inconclusive", checks=(CheckStatus("gradient", "inconclusive", "sparse"),), reason="sparse"
)
SKIPPED = result("case_later", "skipped", reason="needs a GPU")
REPORT = Report((FAILED, PASSED, UNSURE, SKIPPED), ENVIRONMENT, 1.0)


def saying(words):
    """A report in which everything that a user can choose is `words`."""
    picture = replace(PICTURE, title=words, rows=words)
    finding = Finding("forward-error", words, words, (Location(words, 1, words, words),), {words: words})
    tensors = (replace(TENSORS[0], name=words),)
    findings = (replace(finding, picture=picture),)
    failed = Result(words, words, words, "fail", 0.0, (), findings, tensors, notes=(words,), output=words)
    return Report((failed, replace(SKIPPED, reason=words), replace(UNSURE, reason=words)), ENVIRONMENT)


class Document(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_text_report():
    assert text.render(REPORT) == (
        "torch 2.14.1, device cpu, seed 0\n"
        "\n"
        "SKIPPED losses.py::case_later  needs a GPU\n"
        "PASS losses.py::case_tanh  float64, sensitivity 3e-09 [1]\n"
        "\n"
        "[1] TF32 was off\n"
        "\n"
        "INCONCLUSIVE losses.py::case_sparse (0.08s)\n"
        "  unsure   gradient: sparse\n"
        "\n"
        "FAIL losses.py::case_swish (0.08s)\n"
        "  error[wrong-gradient]: the gradient of x is 0.5 times what it should be\n"
        "    --> losses.py:17\n"
        "     17 | return grad * slope\n"
        "        ^ Swish.backward returns it here\n"
        "    help: Look for a missing constant factor of 2.\n"
        "\n"
        "    input     x\n"
        "    index     [0, 2]\n"
        "    analytic  0.41\n"
        "    numeric   0.82\n"
        "    bound     2e-10\n"
        "    cause     scaled\n"
        "\n"
        "    the gradient of x\n"
        "      . . X\n"
        "      . ? X\n"
        "    X wrong, . right, ? not resolved; down: dim 0; across: dim 1\n"
        "\n"
        "  it printed\n"
        "  | step 1\n"
        "\n"
        "INCONCLUSIVE losses.py::case_sparse\n"
        "FAIL losses.py::case_swish  wrong-gradient\n"
        "1 failed, 1 inconclusive, 1 passed, 1 skipped in 1.0s\n"
    )


@pytest.mark.parametrize("report", [replace(REPORT, verbose=True), Report((PASSED,))], ids=["verbose", "one case"])
def test_a_pass_in_full(report):
    assert (
        "PASS losses.py::case_tanh (0.08s)\n"
        "  checked  gradient in float64; a relative error of 3e-09 would show\n"
        "  skipped  reference: none given\n"
        "  note     TF32 was off\n"
        "  against CPU  name  absolute  relative  largest at\n"
        "  gradient     x     1.2e-07   4e-08     [1, 2]\n"
    ) in text.render(report)


MEASURED = CheckStatus("gradient", "pass", None, "float64", 1.5e-4)
SECOND = replace(MEASURED, name="second-order")


@pytest.mark.parametrize(
    ("checks", "words"),
    [
        ((MEASURED, CheckStatus("second-order", "skipped", "not asked for")), "float64, sensitivity 0.00015"),
        ((MEASURED, CheckStatus("compile", "pass")), "float64, sensitivity 0.00015; compiled too"),
        ((MEASURED, CheckStatus("compile", "skipped", "no graph")), "float64, sensitivity 0.00015"),
        ((MEASURED, SECOND), "float64, sensitivity 0.00015, order 2"),
        (
            (MEASURED, CheckStatus("second-order", "pass")),
            "float64, sensitivity 0.00015; order 2: no stated sensitivity",
        ),
        ((replace(MEASURED, sensitivity=None),), "float64, no stated sensitivity"),
        ((CheckStatus("gradient", "pass"),), "no stated sensitivity"),
        ((CheckStatus("gradient", "skipped", "its finding is waived"),), "gradient not checked: its finding is waived"),
        ((), "gradient not checked"),
    ],
)
def test_the_line_of_a_pass_claims_only_what_was_measured(checks, words):
    page = text.render(Report((result("a", "pass", checks=checks, tensors=TENSORS), SKIPPED)))
    assert page.splitlines()[1:-1] == [f"PASS losses.py::a  {words}", ""]


def test_a_pass_shows_its_warning_and_names_what_was_waived():
    warned = result("a", "pass", checks=(MEASURED,), findings=(replace(FINDING, severity="warning"),))
    waived = result("b", "pass", checks=(MEASURED,), findings=(replace(FINDING, severity="waived"),))
    lines = text.render(Report((warned, waived))).splitlines()
    assert lines[:3] == [
        "PASS losses.py::b  float64, sensitivity 0.00015; waived[wrong-gradient]",
        "PASS losses.py::a  float64, sensitivity 0.00015",
        f"  warning[wrong-gradient]: {FINDING.message}",
    ]
    assert f"    help: {FINDING.hint}" in lines and lines[-1].startswith("2 passed, 1 warning, 1 waived")


def test_no_note_is_lost_and_none_is_repeated_for_passes():
    notes = {"a": ("eager", "simulated"), "b": ("simulated",), "c": ("tie", "eager", "simulated")}
    passes = [result(name, "pass", checks=(MEASURED,), notes=own) for name, own in notes.items()]
    page = text.render(Report((*passes, SKIPPED, FAILED, replace(FAILED, notes=("held", "simulated")))))
    assert [line.partition("0.00015")[2] for line in page.splitlines()[1:4]] == [" [1]", "", " [1] [2]"]
    assert "\n[1] eager\n[2] tie\nevery checked case: simulated\n" in page
    assert page.count("simulated") == 1 and "  note     held\n" in page


@pytest.mark.parametrize(
    ("names", "evidence", "listed"),
    [
        (("Swish", "weight"), {"input": "weight", "index": (0, 1)}, ["input weight", "gradient weight"]),
        ((), {"gradient": "weight[0, 1]"}, ["input weight", "gradient weight"]),
        ((), {"output": "output[1][0, 2]"}, ["output output[1]"]),
        ((), {"output": "output[1]"}, ["output output[1]"]),
        ((), {"input": "2x3 float32", "index": "4 int64", "error": "weight"}, ["input input", "input index"]),
        (("Swish",), {}, []),
    ],
)
def test_a_failure_lists_only_the_tensors_that_it_is_about(names, evidence, listed):
    roles = {"input": ("input", "index", "weight"), "output": ("output[0]", "output[1]"), "gradient": ("weight",)}
    tensors = tuple(replace(TENSORS[0], role=role, name=name) for role in roles for name in roles[role])
    findings = (replace(FINDING, code="non-finite", names=names, evidence=evidence),)
    report = Report((replace(FAILED, findings=findings, tensors=tensors, comparisons=COMPARISONS),))

    def rows(page):
        return [" ".join(line.split()[:2]) for line in page.splitlines() if "-1.5 to 2" in line]

    assert rows(text.render(report)) == listed and "against CPU" not in text.render(report)
    assert len(rows(text.render(replace(report, verbose=True)))) == len(tensors)


def failing(**changes):
    return Report((replace(FAILED, findings=(replace(FINDING, **changes),)),), ENVIRONMENT)


@pytest.mark.parametrize("verified", [False, True])
def test_a_verified_hint_is_marked(verified):
    report = failing(verified=verified)
    assert (f"help (verified): {FINDING.hint}" in text.render(report)) == verified
    assert (f"(verified). {FINDING.hint}" in Document(WRITERS["html"](report)).text) == verified
    document = json.loads(WRITERS["json"](report))
    jsonschema.validate(document, SCHEMA)
    assert document["cases"][0]["findings"][0]["verified"] is verified


@pytest.mark.parametrize("format", [name for name in WRITERS if name != "patch"])
def test_a_users_name_prints_as_it_is(format):
    assert "sel_pm_1" in WRITERS[format](failing(evidence={"sel_pm_1": "2x3 float32"}))


def test_an_unresolved_cell_is_never_drawn_as_right():
    numeric = ((1.0, math.nan, math.nan, 1.0), (1.0, 1.0, 2.0, math.nan)) * 16
    wrong = ((False,) * 4, (False, False, True, False)) * 16
    report = failing(picture=replace(PICTURE, analytic=((1.0,) * 4,) * 32, numeric=numeric, wrong=wrong))
    assert text.render(report).count("      . ? X ?\n") == 16 and "? not resolved" in text.render(report)
    page = WRITERS["html"](report)
    assert page.count('fill="#9aa0a6"><title>not resolved<') == 2 * 48  # in the expected map and in the difference
    assert re.findall("<figcaption>(.*?)<", page)[:3] == ["analytic", "expected", "difference"]
    assert "Grey cells were not resolved" in page


@pytest.mark.parametrize("format", WRITERS)
def test_colour_codes_in_users_text_are_dropped(format):
    styled = "\x1b[01;31m\x1b[Kbad\x1b[m\x1b[K \x1b]8;;file:a\x07\x1b[38:5:9mlink\x1b]8;;\x1b\\"
    coloured, plain = (replace(saying(words), errors=(words,)) for words in (styled, "bad link"))
    assert WRITERS[format](coloured) == WRITERS[format](plain)


def test_dropping_a_colour_code_makes_no_command():
    assert_escaped("\n:\x1b[0m:warning::x #\x1b[0m#[error] \x1b\x1b[0m[2J")


def test_colour_changes_no_word():
    coloured = text.render(REPORT, colour=True)
    assert "\x1b[1;31m" in coloured
    plain = [line.rstrip() for line in re.sub(r"\x1b\[[0-9;]*m", "", coloured).splitlines()]
    assert plain == text.render(REPORT).splitlines()


def test_close_values_get_the_digits_that_tell_them_apart():
    finding = replace(FINDING, evidence={"analytic": 1.00000001, "numeric": 1.00000002})
    page = text.render_result(replace(FAILED, findings=(finding,)))
    assert "1.00000001" in page and "1.00000002" in page


def test_a_large_case_fits_80_columns_and_verbose_shows_all_of_it():
    name = "encoder.layers.{}.self_attention.output_projection.parametrizations.weight.original"
    many = tuple(replace(tensor, name=name.format(n), shape=(512, 512, 3, 3)) for tensor in TENSORS for n in range(30))
    grid = ((1.0,) * 32,) * 32
    picture = replace(PICTURE, analytic=grid, numeric=grid, wrong=((False,) * 32,) * 31 + ((True,) * 32,))
    place = Location("/" + "folder/" * 20 + "losses.py", 3, "here " * 30, "y = f(" + "argument, " * 20 + ")")
    findings = (replace(FINDING, locations=(place,), picture=picture, message="形状" * 70),)
    findings = (replace(findings[0], code="non-finite", names=tuple(tensor.name for tensor in many)),)
    report = Report((replace(FAILED, tensors=many, findings=findings),))
    page = text.render(report)
    assert max(map(cell_len, page.splitlines())) <= 80
    assert "and 48 more" in page and "folder/losses.py:3" in page and " X" * 32 in page
    assert text.render(replace(report, verbose=True)).count("512x512x3x3") == 60


def test_json_follows_its_schema_and_is_strict():
    report = replace(REPORT, findings=(FINDING,), errors=("no cases in b.py",))
    document = json.loads(WRITERS["json"](report), parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))
    jsonschema.validate(document, SCHEMA)
    assert document["cases"][0]["tensors"][1]["high"] == "inf"
    assert document["summary"] == {"pass": 1, "fail": 1, "inconclusive": 1, "skipped": 1}


@pytest.mark.parametrize(
    ("name", "record"),
    {
        **{"case": Result, "check": CheckStatus, "finding": Finding, "location": Location},
        **{"picture": Picture, "tensor": TensorSummary, "comparison": Comparison},
    }.items(),
)
def test_the_schema_describes_every_field(name, record):
    assert set(SCHEMA["$defs"][name]["properties"]) == {field.name for field in fields(record)}


def test_an_outcome_survives_the_way_from_the_worker():
    finding = replace(FINDING, evidence={"input": "x"}, picture=replace(PICTURE, analytic=((1.0,),), numeric=((2.0,),)))
    outcome = Outcome(CHECKS, (finding, replace(finding, verified=True)), TENSORS, COMPARISONS, ("a note",), 7)
    assert to_outcome(json.loads(encode({"outcome": outcome}))["outcome"]) == outcome


def test_junit_counts_and_marks_every_verdict():
    root = ElementTree.fromstring(WRITERS["junit"](REPORT))
    (suite,) = root
    assert [suite.get(key) for key in ("tests", "failures", "errors", "skipped")] == ["4", "1", "1", "1"]
    # The common schema allows the root no other attributes.
    assert root.attrib == {"name": "gradcheck-cli", "tests": "4", "failures": "1", "errors": "1", "time": "0.320"}
    cases = {case.get("name"): case for case in suite.iter("testcase")}
    assert {name: [child.tag for child in case] for name, case in cases.items()} == {
        "case_swish": ["failure", "system-out"],
        "case_tanh": [],
        "case_sparse": ["error"],
        "case_later": ["skipped"],
    }
    assert [cases["case_swish"].get(key) for key in ("classname", "file", "line")] == ["losses", "losses.py", "17"]
    assert "return grad * slope" in cases["case_swish"][0].text


@pytest.mark.parametrize("format", [name for name in WRITERS if name != "patch"])
def test_an_incomplete_report_says_so(format):
    page = WRITERS[format](Report((PASSED,), ENVIRONMENT, incomplete=True))
    assert re.search(r'is incomplete|"incomplete": true', page)
    if format == "junit":
        assert ElementTree.fromstring(page).get("errors") == "1"


def test_annotations_land_on_the_line_from_the_root_of_the_checkout(tmp_path, monkeypatch):
    (tmp_path / "lib").mkdir()
    monkeypatch.chdir(tmp_path / "lib")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path))
    finding = replace(FINDING, locations=(Location("/elsewhere/torch.py", 5, "raised"), *FINDING.locations))
    first = WRITERS["github"](Report((replace(FAILED, findings=(finding,)),))).splitlines()[0]
    assert first.startswith("::error file=lib/losses.py,line=17,title=wrong-gradient%3A losses.py%3A%3Acase_swish::the")


@pytest.mark.parametrize(
    ("severity", "strict", "level"),
    [("warning", False, "warning"), ("warning", True, "error"), ("waived", True, "notice")],
)
def test_annotation_levels(severity, strict, level):
    report = Report((replace(PASSED, findings=(replace(FINDING, severity=severity),)),), strict=strict)
    assert WRITERS["github"](report).startswith(f"::{level} ")


@pytest.mark.parametrize("number", [10, 11])
def test_the_job_summary_has_what_the_annotations_leave_out(number):
    report = Report((PASSED, *(replace(FAILED, id=f"losses.py::case_{i}") for i in range(number))))
    assert ("only 10 errors" in WRITERS["github"](report)) == (number > 10)
    summary = Document(WRITERS["summary"](report))
    assert summary.tags.count("details") == summary.text.count("return grad * slope") == number


def test_a_job_summary_too_large_for_github_keeps_the_failures_and_says_what_is_missing():
    warned = replace(PASSED, findings=(replace(FINDING, severity="warning", message="long " * 700),))
    page = WRITERS["summary"](Report((*[warned] * 400, FAILED)))
    assert len(page.encode()) < 2**20 and "case_swish" in page
    assert f"{401 - page.count('<details'):,} more did not fit" in page


def test_html_sets_apart_what_the_search_tried():
    notes = ("TF32 was off", "the search checked 9 valid variants of 12 tried, varying <dim>")
    searched = replace(
        PASSED, checks=(*CHECKS, CheckStatus("search", "pass", "9 variants")), notes=notes, searched=notes[1:]
    )
    words = Document(WRITERS["html"](Report((searched,)))).text
    assert "search: 9 variants" in words and words.count("varying <dim>") == 1
    assert "What the search triedThe search checked 9" in words
    assert "What the search tried" not in WRITERS["html"](REPORT)


def test_html_needs_nothing_else_and_draws_the_maps_and_the_curve():
    source = WRITERS["html"](REPORT)
    document = Document(source)
    assert not {"src", "href"} & document.attributes and "url(" not in source
    assert [document.tags.count(tag) for tag in ("svg", "rect", "circle", "script")] == [4, 18, 2, 0]
    assert "return grad * slope" in document.text and "needs a GPU" in document.text


def assert_escaped(words):
    pages = {format: write(saying(words)) for format, write in WRITERS.items()}
    for format, page in pages.items():
        page.encode()
        assert not re.search(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]|##\[", page), format
        commands = [line for line in page.splitlines() if line.lstrip().startswith("::")]
        assert len(commands) == (2 if format == "github" else 0), format
    assert len(pages["github"].splitlines()) == 3
    assert len(list(ElementTree.fromstring(pages["junit"]).iter("testcase"))) == 3
    assert not {"script"} & set(Document(pages["html"]).tags)
    rendered = Document(MarkdownIt("commonmark").render(pages["summary"]))
    assert set(rendered.tags) == {"h3", "p", "code", "details", "summary", "b", "pre"}
    return pages


def test_hostile_text_is_escaped_and_still_readable_in_every_format():
    pages = assert_escaped(HOSTILE)
    readable = "[/bold] <b>&\\x00\\x1b[2J ]]>"
    assert readable in pages["text"] and readable in pages["github"] and "%250A" in pages["github"]
    assert readable in Document(pages["html"]).text
    assert readable in ElementTree.fromstring(pages["junit"]).find(".//failure").get("message")
    assert json.loads(pages["json"])["cases"][0]["findings"][0]["message"] == HOSTILE.replace("\udc80", "\\udc80")


PIECES = st.sampled_from(["::", "\n", " " * 70, "##[", "#", "<", "&", '"', "\r", "\x85", "\u2028", "\xa0", "形", "\t"])
PIECES |= st.sampled_from([":", "\x1b", "\x1b[0m", "[31m", "\n\n", "`", "*a*", "[a](b)", "</pre>", "\n# "])


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(PIECES | st.text(max_size=8), max_size=12).map("".join))
def test_any_text_is_escaped(words):
    assert_escaped(words)


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.text("ab 形\n", max_size=200), st.integers(40, 120))
def test_wrapping_keeps_the_width_and_every_character(words, width):
    page = Page(width)
    page.prose(words, 4, lead=("> ", ""))
    assert max(map(cell_len, page.render().splitlines())) <= width
    assert "".join(page.render().split()) == ">" + "".join(words.split())
