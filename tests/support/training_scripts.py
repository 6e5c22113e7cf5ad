"""Running a training loop under `diagnose` in this process, and reading its result."""

import sys
import textwrap

from gradcheck_cli import _engine
from gradcheck_cli._model.records import conclude
from gradcheck_cli._model.settings import Monitor, Settings
from tests.support.gallery import MARK, assert_found
from tests.support.training_faults import SETUP


class Diagnose:
    """Runs `SETUP` and a body as a script. Afterwards it has that script's path, marked lines and globals."""

    def __init__(self, folder):
        self.folder, self.count = folder, 0

    def __call__(self, body, *args, **settings):
        text = SETUP + textwrap.dedent(body)
        self.count += 1
        self.path = self.folder / f"train{self.count}.py"
        self.path.write_text(text)
        self.marked = [number for number, line in enumerate(text.splitlines(), 1) if MARK in line]
        outcome = _engine.watch(str(self.path), list(args), Settings(**settings), Monitor())
        self.globals = vars(sys.modules["__main__"])
        return conclude(outcome, id="train.py", file="", name="train.py", seconds=0.0, strict=False)


def assert_first_at(result, code, lines):
    assert_found(result, code, lines)
    assert result.findings[0].locations[0].line in lines, (result.findings[0].locations, lines)


def statuses(result):
    return {check.name: check.status for check in result.checks}
