"""The flow of a training run in each report."""

import json
from xml.etree import ElementTree

import jsonschema

from gradcheck_cli._model.flow import Flow, LayerFlow, TermFlow
from gradcheck_cli._model.records import Finding, Result
from gradcheck_cli._report import flow_plots, json_report, text
from gradcheck_cli._report.record import Report
from gradcheck_cli._wire.messages import encode, to_outcome
from tests.support.paths import DOCS

LAYERS = tuple(
    LayerFlow(f"encoder.<b>.layers.{i}.feed_forward.dense", (None, 10.0 ** (i / 5 - 19)), (0.0, 1e-3), (None, i / 99))
    for i in range(100)
)
TERMS = (
    TermFlow("loss", (2.0, -1.0), (None, None), True),
    *(TermFlow(f"term {i}", (i, i), (1.0, None)) for i in range(9)),
)
FINDINGS = (
    Finding("vanishing-gradient", "it vanishes", "", severity="warning", names=(LAYERS[3].name,)),
    Finding("graph-cut", "it is cut", "", evidence={"term": "term 0"}, severity="warning"),
)
RESULT = Result("train.py", "train.py", "train.py", "pass", 0.0, findings=FINDINGS, flow=Flow((0, 90), LAYERS, TERMS))


def test_a_hundred_layers_take_a_dozen_rows_of_80_columns():
    rows = text.render_result(RESULT).split("\n\n")[-1].splitlines()
    assert len(rows) == 12 and max(map(len, rows)) <= 80
    bars = [row.count("#") for row in rows[1:6]]
    assert bars == sorted(set(bars)) and ".20." in rows[2]
    assert [number for number, row in enumerate(rows) if row.startswith("  !")] == [1, 8] and "term 0" in rows[8]
    assert rows[-1].strip() == "and 6 more"


def test_the_plots_mark_findings_and_keep_names_as_text():
    page = ElementTree.fromstring(flow_plots.render(RESULT.flow, FINDINGS))
    assert page.find(".//b") is None and len(page.findall("svg")) == 2
    assert len(page.findall(f".//rect[@fill='{flow_plots.ALARM}']")) == 1
    assert [one.text for one in page.findall(f".//text[@fill='{flow_plots.ALARM}']")] == ["term 0"]


def test_the_series_reach_the_json_report():
    outcome = dict.fromkeys(("checks", "findings", "tensors", "comparisons", "gaps"), ()) | {"flow": RESULT.flow}
    assert to_outcome(json.loads(encode(outcome))).flow == RESULT.flow
    document = json.loads(json_report.render(Report((RESULT,))))
    schema = json.loads((DOCS / "report.schema.json").read_text(encoding="utf-8"))
    jsonschema.validate(document["cases"][0], {"$ref": "#/$defs/case", "$defs": schema["$defs"]})
    assert document["cases"][0]["flow"]["layers"][0]["gradient"] == [None, 1e-19]
