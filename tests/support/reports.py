"""Reading the command's JSON report."""

import json

from tests.support.paths import DOCS

SCHEMA = json.loads((DOCS / "report.schema.json").read_text(encoding="utf-8"))


def statuses(case):
    """The status of each check of one case in a report, by the check's name."""
    return {check["name"]: check["status"] for check in case["checks"]}
