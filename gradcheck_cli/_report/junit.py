"""JUnit XML, in the subset that GitHub's reporters, GitLab and Jenkins all read."""

import os
from dataclasses import replace
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from .._model.records import Result
from . import escaping, text
from .record import INCOMPLETE, Report

COUNTED = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def render(report: Report) -> str:
    root = Element("testsuites", name="gradcheck-cli")
    by_file: dict[str, list[Result]] = {}
    for result in report.results:
        by_file.setdefault(result.id.removesuffix(f"::{result.name}"), []).append(result)
    for label, results in by_file.items():
        suite = _suite(root, label, report)
        for result in results:
            _case(suite, label, result, report)
    _whole_run(root, report)
    for element in (*root, root):
        _count(element)
    del root.attrib["skipped"]  # the common schema has it only on a suite
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{escaping.for_markup(ElementTree.tostring(root, "unicode"))}\n'


def _add(parent: Element, tag: str, body: str | None = None, **attributes: str) -> Element:
    element = SubElement(parent, tag, {key: escaping.printable(value) for key, value in attributes.items()})
    element.text = body and escaping.printable(body)
    return element


def _suite(root: Element, name: str, report: Report) -> Element:
    suite = _add(root, "testsuite", name=name)
    properties = _add(suite, "properties")
    for key, value in report.environment.items():
        _add(properties, "property", name=key, value=str(value))
    return suite


def _case(suite: Element, label: str, result: Result, report: Report) -> None:
    # Jenkins splits a class name at its dots into a package and a class.
    classname = label.removesuffix(".py").strip(os.sep).replace(os.sep, ".")
    name = result.name or "import"
    case = _add(suite, "testcase", classname=classname, name=name, file=result.file, time=f"{result.seconds:.3f}")
    body = text.render_result(replace(result, output=""))
    if result.verdict == "fail":
        finding = next(filter(report.fails_on, result.findings))
        _add(case, "failure", body, type=finding.code, message=f"{finding.code}: {finding.message}")
        if lines := [place.line for place in finding.locations if place.file == result.file]:
            case.set("line", str(lines[0]))
        if result.output:
            _add(case, "system-out", result.output)
    elif result.verdict == "inconclusive":
        # Not `skipped`, which every reader shows as green.
        _add(case, "error", body, type="inconclusive", message=f"inconclusive: {result.reason}")
    elif result.verdict == "skipped":
        _add(case, "skipped", message=result.reason or "")
    elif result.findings:
        _add(case, "system-out", body)


def _whole_run(root: Element, report: Report) -> None:
    """Add a test case for each problem that belongs to no case. Otherwise a failed run would look green."""
    entries = []
    if report.incomplete:
        entries.append(("error", "incomplete", INCOMPLETE))
    entries += [("error", "could not run", message) for message in report.errors]
    for finding in report.findings:
        tag = "failure" if report.fails_on(finding) else "system-out"
        entries.append((tag, f"{finding.code} {finding.evidence.get('waiver', '')}".strip(), finding.message))
    if not entries:
        return
    suite = _suite(root, "gradcheck-cli", report)
    for tag, name, message in entries:
        case = _add(suite, "testcase", classname="gradcheck-cli", name=name, time="0.000")
        _add(case, tag, message, **({} if tag == "system-out" else {"message": message.split("\n")[0]}))


def _count(element: Element) -> None:
    cases = list(element.iter("testcase"))
    element.set("tests", str(len(cases)))
    for attribute, tag in COUNTED.items():
        element.set(attribute, str(sum(case.find(tag) is not None for case in cases)))
    element.set("time", f"{sum(float(case.attrib['time']) for case in cases):.3f}")
