"""The commands, run as a user runs them."""

import json
import os
import pty
import sys
from xml.etree import ElementTree

import jsonschema
import numpy
import pytest
import torch

from gradcheck_cli._model.codes import CODES
from tests.support.paths import PROGRAMS, marked_line
from tests.support.reports import SCHEMA

SOUND = "import torch\n\ndef case_{}():\n    {}\n    return torch.sin, (torch.randn(3, requires_grad=True),)\n"
MIXED = PROGRAMS / "front" / "mixed.py"


def sound(name, statement="pass"):
    return SOUND.format(name, statement)


def timeless(finished):
    return [{**case, "seconds": 0} for case in finished.report["cases"]]


@pytest.fixture(scope="module")
def serial(shared_project):
    shared_project.copy(MIXED, "gate/mixed_cases.py")
    shared_project.write("gate/one_cases.py", sound("only"))
    files = ("--output", "r.xml", "--output", "r.html", "--output", "github:r.log")
    return shared_project.run("run", "gate", "--output", "json:-", *files)


def test_one_run_writes_every_format(serial, shared_project):
    assert serial.status == 1
    jsonschema.validate(serial.report, SCHEMA)
    assert serial.report["summary"] == {"pass": 5, "fail": 1, "inconclusive": 0, "skipped": 1}
    assert ElementTree.parse(shared_project.folder / "r.xml").getroot().get("tests") == "7"
    assert "<svg" in (shared_project.folder / "r.html").read_text()
    annotation = f"::error file=gate/mixed_cases.py,line={marked_line(MIXED)},"
    assert (shared_project.folder / "r.log").read_text().startswith(annotation)
    assert "error[wrong-gradient]" in serial.stderr and "\x1b" not in serial.stderr
    assert max(map(len, serial.stderr.splitlines())) <= 80


def test_two_jobs_give_the_serial_report(serial, shared_project):
    assert timeless(shared_project.run("run", "gate", "--format", "json", "--jobs", "2")) == timeless(serial)


def test_shards_are_disjoint_and_complete(serial, shared_project):
    shards = [shared_project.run("run", "gate", "--format", "json", "--shard", f"{index}/2") for index in (1, 2)]
    shares = [timeless(shard) for shard in shards]
    assert sorted(map(len, shares)) == [3, 4]
    assert sorted(map(str, shares[0] + shares[1])) == sorted(map(str, timeless(serial)))


def test_an_empty_shard_passes(serial, shared_project):
    finished = shared_project.run("run", "gate/one_cases.py", "--shard", "2/2", "--format", "json")
    assert (finished.status, finished.cases) == (0, {})


def test_list_names_cases_as_targets(serial, shared_project):
    finished = shared_project.run("list", "gate", "psroi::case_no_boxes", "-k", "::case_")
    expected = [*(case["id"] for case in serial.report["cases"]), "psroi::case_no_boxes"]
    assert (finished.status, finished.stdout.splitlines()) == (0, expected)


def test_configuration_makes_a_bare_run_the_gate_and_flags_win(project):
    project.copy(MIXED, "gate/mixed_cases.py")
    table = 'targets = ["gate"]\nseed = 3\nstrict = true\nignore = ["wrong-gradient:Reverse", "graph-cut"]\n'
    project.write("pyproject.toml", f'[tool.gradcheck-cli]\noutput = ["r.json"]\n{table}')
    strict = project.run("run", cwd=project.folder / "gate")
    report = json.loads((project.folder / "r.json").read_text())
    assert (strict.status, report["summary"]["fail"], report["environment"]["seed"]) == (1, 0, 3)
    assert [finding["evidence"] for finding in report["findings"]] == [{"waiver": "graph-cut"}]
    assert "waived[wrong-gradient]" in strict.stdout and "warning[unused-waiver]" in strict.stdout
    lenient = project.run("run", "--no-strict", "--seed", "4", "--format", "json", "-k", "reversed")
    assert (lenient.status, lenient.report["environment"]["seed"], lenient.report["findings"]) == (0, 4, [])
    assert list(lenient.cases) == ["case_reversed"]


def test_files_import_as_under_python(project):
    project.write("größe und form/ops/__init__.py", "MINE = True\n")
    own_ops = (
        sound("own_ops", "import ops; assert ops.MINE") + "\nif __name__ == '__main__':\n    raise SystemExit(1)\n"
    )
    project.write("größe und form/bom_cases.py", b"\xef\xbb\xbf" + own_ops.replace("\n", "\r\n").encode())
    project.write("pkg/__init__.py", "VALUE = 1\n")
    project.write("pkg/sub/__init__.py", "")
    project.write("pkg/sub/deep_cases.py", "from .. import VALUE\nimport pkg\n" + sound("relative", "assert pkg.VALUE"))
    project.write("loose/near.py", "VALUE = 1\n")
    project.write("loose/v1.2_cases.py", "from .near import VALUE\n" + sound("no_init"))
    project.write("loose/case_helpers.py", "case_count = 3\n")
    project.write("other/random.py", sound("shadow", "import random; random.random()"))
    project.write("syntax_cases.py", "import torch\n\ndef case_a(:\n")
    project.write("missing_cases.py", "import torch\nimport no_such_module\n")
    finished = project.run("run", ".", "other/random.py", "--format", "json")
    passed = {name for name, case in finished.cases.items() if case["verdict"] == "pass"}
    assert (finished.status, passed) == (1, {"case_own_ops", "case_relative", "case_no_init", "case_shadow"})
    for file, line in (("syntax_cases.py", 3), ("missing_cases.py", 2)):
        (finding,) = finished.cases[file]["findings"]
        place = finding["locations"][0]
        assert (finding["code"], place["file"], place["line"]) == ("load-error", file, line)


def test_bare_callables_take_every_kind_of_input(project):
    project.write(
        "bare.py", "def mix(x, table, rows, gain, power, *, mask):\n    return x * table[rows] * gain**power * mask\n"
    )
    project.write("lib/forms.py", "from bare import mix\n")
    numpy.save(project.folder / "table.npy", numpy.arange(12, dtype=">f8").reshape(4, 3))
    torch.save(torch.tensor([0, 3]), project.folder / "rows.pt")
    specs = [
        word
        for spec in ("mask=3:bool", "2x3:float64", "table.npy", "rows.pt", "3:const", "=2")
        for word in ("--input", spec)
    ]
    finished = project.run("run", "bare.py::mix", "lib.forms:mix", *specs, "--format", "json")
    assert (finished.status, [case["id"] for case in finished.report["cases"]]) == (
        0,
        ["bare.py::mix", "lib.forms::mix"],
    )
    tensors = finished.cases["mix"]["tensors"]
    given = {tensor["name"]: tensor["dtype"] for tensor in tensors if tensor["role"] == "input"}
    assert given == {"x": "float64", "table": "float64", "rows": "int64", "gain": "float32", "mask": "bool"}
    assert [tensor["name"] for tensor in tensors if tensor["role"] == "gradient"] == ["x", "table"]


def test_targets_that_cannot_run_are_named_and_the_rest_still_do(project):
    project.write("a.py", sound("first"))
    project.write("b.py", sound("second"))
    project.write("c.py", "def helper(x):\n    return x\n")
    project.write("d.py", "")
    finished = project.run("run", "a.py", "b.py::case_secnod", "c.py::helper", "d.py", "gone.module:f")
    assert finished.status == 2 and "1 passed" in finished.stdout and "Traceback" not in finished.stderr
    for words in (
        "did you mean case_second?",
        "needs one --input",
        "no cases in d.py",
        "def case_tanh",
        "no module gone",
    ):
        assert words in finished.stderr


@pytest.mark.parametrize(
    ("keyword", "words"), [("later", "every case is skipped"), ("nothing", "no case has 'nothing'")]
)
def test_a_run_that_checks_nothing_is_not_green(serial, shared_project, keyword, words):
    finished = shared_project.run("run", "gate/mixed_cases.py", "-k", keyword)
    assert finished.status == 2 and words in finished.stderr


def test_waiving_a_crash_or_a_load_error_does_not_pass_the_case(project):
    project.write("a.py", sound("dies", "import os; os._exit(0)") + sound("raises", "1 / 0"))
    finished = project.run("run", "a.py", "--ignore", "crash", "--ignore", "load-error", "--format", "json")
    seen = [(case["verdict"], case["findings"][0]["severity"]) for case in finished.cases.values()]
    assert (finished.status, seen) == (3, [("inconclusive", "waived")] * 2)


def test_a_fault_of_the_tool_is_status_4_and_loses_no_result(project):
    project.write("a.py", "from gradcheck_cli import _engine\n_engine.examine = None\n" + sound("hit"))
    project.write("b.py", sound("spared"))
    finished = project.run("run", "a.py", "b.py", "--format", "json")
    assert finished.status == 4 and "a fault of gradcheck-cli" in finished.stderr
    assert [(case["verdict"], case["findings"]) for case in finished.cases.values()] == [
        ("inconclusive", []),
        ("pass", []),
    ]


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["run"], "[tool.gradcheck-cli]"),
        (["run", "psroi", "--input", "3"], "does not name one"),
        (["run", "psroi", "--shard", "0/2"], "--shard: expected I/N"),
        (["run", "psroi", "--output", "gone/r.json"], "no folder gone"),
        (["diagnose", "python", "train.py"], "leave out python"),
        (["explain", "graph-cot"], "did you mean graph-cut?"),
    ],
)
def test_bad_usage_is_one_message(project, words, advice):
    finished = project.run(*words)
    assert (finished.status, finished.stdout, finished.stderr.count("error:")) == (2, "", 1)
    assert advice in finished.stderr


def test_explain_and_list_need_no_run(project):
    index, page, bundled = project.run("explain"), project.run("explain", "graph-cut"), project.run("list")
    assert all(code in index.stdout for code in CODES)
    examples = CODES["graph-cut"].faulty + CODES["graph-cut"].mended
    assert all(line in page.stdout for line in examples.splitlines())
    assert "mask-pair-faults" in bundled.stdout and max(map(len, (index.stdout + bundled.stdout).splitlines())) <= 80


def test_the_front_never_imports_torch(project):
    program = (
        "import sys\nfrom gradcheck_cli._cli import main\n"
        "try:\n    main()\nfinally:\n    print('torch' in sys.modules, file=sys.stderr)"
    )
    finished = project.run("run", "psroi::case_no_boxes", "--format", "json", command=(sys.executable, "-c", program))
    assert (finished.status, finished.stderr) == (0, "False\n")
    assert finished.report["environment"]["pooling_kernels"] in ("native", "portable")


def test_a_run_that_is_refused_leaves_no_process(project):
    program = (
        "import psutil, sys\nfrom gradcheck_cli._cli import main\n"
        "try:\n    main()\nfinally:\n    print(psutil.Process().children())"
    )
    finished = project.run("run", "psroi", "--no-such-option", command=(sys.executable, "-c", program))
    assert (finished.status, finished.stdout) == (2, "[]\n")


def on_a_terminal(project, *words, **variables):
    screen, device = pty.openpty()
    process = project.start(*words, stdout=device, stderr=device, env=project.variables | {"TERM": "xterm"} | variables)
    os.close(device)
    seen = b""
    try:
        while chunk := os.read(screen, 4096):
            seen += chunk
    except OSError:  # Linux's way to say that the other end has closed
        pass
    os.close(screen)
    assert project.finish(process).status == 0
    return seen.decode()


def test_a_terminal_gets_progress_and_colour_unless_told_otherwise(project):
    project.write("a.py", sound("slow", "import time; time.sleep(1)"))
    seen = on_a_terminal(project, "run", "a.py")
    assert "0/1" in seen and "\x1b[1;32mPASS" in seen
    assert "\x1b" not in on_a_terminal(project, "explain", "crash", NO_COLOR="1")


SCRIPT = PROGRAMS / "front" / "plain_script.py"


def test_a_script_runs_as_under_python_and_leaves_stdout_to_the_report(project):
    project.write("job/near.py", "GREETING = 'hello'\n")
    project.copy(SCRIPT, "job/train.py")
    finished = project.run("diagnose", "--format", "json", "job/train.py", "--format", "x", "--help", typed="typed\n")
    jsonschema.validate(finished.report, SCHEMA)
    assert (finished.status, finished.cases["train.py"]["verdict"]) == (0, "pass")
    assert finished.stderr == "hello __main__ ['job/train.py', '--format', 'x', '--help'] typed\nat exit\n"
    assert (project.folder / "log.txt").read_text() == "never closed"


def test_a_script_that_crashes_keeps_its_earlier_findings(project):
    script = str(PROGRAMS / "front" / "crashes_after_a_fault.py")
    finished = project.run("diagnose", script, "--ignored-by-the-script")
    assert finished.status == 1 and finished.stdout.startswith("trained\n")
    assert "error[wrong-gradient]" in finished.stdout and "error[crash]" in finished.stdout


def test_the_help_groups_the_options_and_the_shell_completes_a_code(project):
    verdict = project.run("run", "--help").stdout.partition("Verdict:")[2].partition("Reports:")[0]
    assert "--ignore" in verdict and "--device" not in verdict
    words = {"COMP_WORDS": "gradcheck-cli explain data", "COMP_CWORD": "2"}
    project.variables |= {"_GRADCHECK_CLI_COMPLETE": "complete_bash", **words}
    assert project.run().stdout.split() == ["data-race"]


def test_a_model_that_differs_from_its_reference_gets_a_table_of_layers(project):
    project.write(
        "models.py",
        """
        import copy, torch
        from torch import nn
        from gradcheck_cli import Case

        def case_model():
            model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
            reference = copy.deepcopy(model)
            model[1] = nn.Softsign()
            return Case(model, (torch.randn(5, 3),), reference=reference)
        """,
    )
    finished = project.run("run", "models.py", "--output", "report.html")
    assert finished.status == 1 and "gradient of base changed gap noise" in " ".join(finished.stdout.split())
