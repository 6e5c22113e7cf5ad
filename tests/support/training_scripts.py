"""Running a training program under `diagnose` in this process, and reading its result."""

import functools
import inspect
import linecache
import sys
import textwrap

from gradcheck_cli import _engine
from gradcheck_cli._model.records import conclude
from gradcheck_cli._model.settings import Monitor, Settings
from tests.support.gallery import MARK, assert_found
from tests.support.paths import PROGRAMS

SCRIPTS = PROGRAMS / "training" / "scripts"
LAUNCHER = PROGRAMS / "training" / "launcher.py"
SETUP = (PROGRAMS / "training" / "preamble.py").read_text(encoding="utf-8")

pending = []  # the function that the launcher calls next


class Diagnose:
    """Runs a function, a script or a piece of text. Afterwards `globals` holds the variables of what ran."""

    def __init__(self, folder):
        self.folder, self.count = folder, 0

    def __call__(self, body, *args, **settings):
        """Run `SETUP` and a piece of text as a script. `marked` then holds the numbers of its marked lines."""
        text = SETUP + textwrap.dedent(body)
        self.count += 1
        path = self.folder / f"train{self.count}.py"
        path.write_text(text)
        self.marked = [number for number, line in enumerate(text.splitlines(), 1) if MARK in line]
        return self.script(path, *args, **settings)

    def script(self, path, *args, **settings):
        self.path = path
        outcome = _engine.watch(str(path), list(args), Settings(**settings), Monitor())
        self.globals = vars(sys.modules["__main__"])
        return conclude(outcome, id="train.py", file="", name="train.py", seconds=0.0, strict=False)

    def call(self, program, **settings):
        pending.append(program)
        result = self.script(LAUNCHER, **settings)
        self.globals = self.globals["frame"].f_locals
        return result

    def faulty(self, program, **settings):
        return self.call(functools.partial(program, bug=True), **settings)

    def mended(self, program, **settings):
        return self.call(functools.partial(program, bug=False), **settings)


def programs_in(*modules):
    """The functions that `faulty` or `sound` lists in these files, by file and name."""
    return {
        f"{module.__name__.rpartition('.')[2]}.{name}": value
        for module in modules
        for name, value in vars(module).items()
        if inspect.isfunction(value) and hasattr(value, "code")
    }


def is_marked(location):
    return MARK in linecache.getline(location.file, location.line)


def marks_in(function):
    """The numbers of a function's marked lines."""
    lines, first = inspect.getsourcelines(function)
    return [number for number, line in enumerate(lines, first) if MARK in line]


def assert_at_mark(result, code):
    """The result has one finding, of this code, and its first location is a marked line."""
    assert_found(result, code, None)
    assert is_marked(result.findings[0].locations[0]), result.findings[0].locations


def assert_first_at(result, code, lines):
    assert_found(result, code, lines)
    assert result.findings[0].locations[0].line in lines, (result.findings[0].locations, lines)


def statuses(result):
    return {check.name: check.status for check in result.checks}
