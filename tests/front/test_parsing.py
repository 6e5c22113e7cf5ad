"""What users type: targets, --output, options and pyproject.toml. None of it needs a worker."""

import os
import stat
from importlib.util import find_spec

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from gradcheck_cli._front.request import config, outputs, targets
from gradcheck_cli._front.request.outputs import Destination
from gradcheck_cli._front.supervise.capture import Capture
from gradcheck_cli._model.options import PARSERS, parse_options
from gradcheck_cli._model.settings import UsageError
from gradcheck_cli._wire import stacks

quick = settings(derandomize=True, max_examples=200, deadline=None, database=None)


def typed(*pieces):
    return st.lists(st.sampled_from(pieces) | st.text(max_size=3), max_size=6).map("".join)


@pytest.fixture
def here(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    return project


def resolve(project, *names):
    return targets.resolve(names, (), project.folder)


def test_a_folder_gives_its_case_files_in_order_and_skips_environments(here):
    for name in ("t/z_cases.py", "t/case_a.py", "t/deep/b_cases.py", "t/helper.py", "t/.old/c_cases.py"):
        here.write(name, "")
    here.write("t/env/pyvenv.cfg", "")
    here.write("t/env/d_cases.py", "")
    (here.folder / "t" / "loop").symlink_to(here.folder / "t")
    assert [source.label for source in resolve(here, "t")] == ["t/case_a.py", "t/z_cases.py", "t/deep/b_cases.py"]
    assert [source.label for source in resolve(here, "t/*_cases.py")] == ["t/z_cases.py"]


def test_a_file_named_twice_is_one_source(here):
    path = here.write("a [1].py", "")
    (source,) = resolve(here, "a [1].py::case_x", f"{path}::case_y", "./a [1].py::case_x")
    assert (source.label, source.names, source.whole) == ("a [1].py", ("case_x", "case_y"), False)


def test_bundled_and_module_targets(here):
    assert [source.label for source in resolve(here, "psroi", "all")] == [
        "psroi",
        "roi",
        "maxpool",
        "mask-pair",
        "ce3d",
    ]
    assert resolve(here, "mask-pair-faults")[0].module == "gradcheck_cli.cases.mask_pair_faults"
    (source,) = resolve(here, "torch.nn.functional:gelu")
    assert (source.module, source.names) == ("torch.nn.functional", ("gelu",))


@pytest.mark.parametrize(
    ("target", "advice"),
    [
        ("psrio", "did you mean psroi?"),
        ("loses.py", "no file or folder loses.py; did you mean losses.py?"),
        ("losses.py:case_a", "losses.py::case_a"),
        ("losses.py::", "no name after"),
        ("notes.txt", "not a Python file"),
        ("empty", "def case_tanh"),
        ("roi", "write ./roi"),
        ("", "empty"),
    ],
)
def test_a_bad_target_says_what_to_write(here, target, advice):
    for name in ("losses.py", "notes.txt", "empty/helper.py", "roi/my_cases.py"):
        here.write(name, "")
    with pytest.raises(UsageError) as error:
        resolve(here, target)
    assert advice in str(error.value)


@quick
@given(target=typed("psroi", "a", ".py", "::", ":", "[", "?", "a/", "-faults", "x" * 300))
def test_any_target_is_resolved_or_refused(shared_project, target):
    assume("\0" not in target and not target.startswith(("/", "~", ".")))  # typeable, and inside the folder
    try:
        assert resolve(shared_project, target)
    except UsageError as error:
        assert str(error)


@pytest.mark.parametrize(
    ("specs", "format", "expected"),
    [
        ([], None, [("text", None)]),
        ([], "json", [("json", None)]),
        (["r.xml", "r.HTML", "github:-"], None, [("junit", "r.xml"), ("html", "r.HTML"), ("github", None)]),
        (["r.xml"], "json", [("json", "r.xml")]),
        (["junit:r.json"], "github", [("junit", "r.json"), ("github", None)]),
    ],
)
def test_output_forms(here, specs, format, expected):
    planned = outputs.plan(specs, format, here.folder)
    assert planned == [Destination(format, path and str(here.folder / path)) for format, path in expected]
    assert os.listdir(here.folder) == [".git"]


@pytest.mark.parametrize(
    ("specs", "advice"),
    [
        (["gone/r.json"], "there is no folder gone"),
        ([".git"], "is a folder"),
        (["report"], "does not tell the format"),
        (["junti:r.xml"], "did you mean junit?"),
        (["json:cases.py"], "never written to a .py file"),
        (["json:r.out", "html:./r.out"], "two reports"),
        (["json:-", "html:-"], "cannot both go to stdout"),
        (["json:"], "names no file"),
        (["x" * 300 + ".json"], "cannot be written"),
    ],
)
def test_a_bad_output_is_refused(here, specs, advice):
    with pytest.raises(UsageError) as error:
        outputs.plan(specs, None, here.folder)
    assert advice in str(error.value)


def test_a_failed_write_keeps_the_old_report(here, monkeypatch):
    path = here.write("r.json", "old")

    def full(descriptor):
        raise OSError("no space left")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="no space"):
        outputs.write(str(path), "new")
    assert path.read_text() == "old" and sorted(os.listdir(here.folder)) == [".git", "r.json"]


def test_writing_keeps_a_link_and_the_permissions(here):
    real, link = here.write("real.json", "old"), here.folder / "link.json"
    real.chmod(0o640)
    link.symlink_to(real)
    outputs.write(str(link), "new")
    assert (link.is_symlink(), real.read_text(), stat.S_IMODE(real.stat().st_mode)) == (True, "new", 0o640)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_configuration_is_found_from_below_with_or_without_a_byte_order_mark(here, encoding):
    table = '[tool.gradcheck-cli]\r\ntargets = "größe"\r\nmax-memory = 2\r\nignore = ["graph-cut:Ste"]\r\n'
    here.write("pyproject.toml", table.encode(encoding))
    here.write("sub/pyproject.toml", "[tool.ruff]")
    found = config.find(here.folder / "sub")
    assert found.folder == here.folder
    assert found.values == {"targets": ("größe",), "max_memory": 2.0, "ignore": ("graph-cut:Ste",)}


@pytest.mark.parametrize(
    ("toml", "advice"),
    [
        ("[tool.gradcheck-cli]\nmax_memory = 2", "no key 'max_memory'; did you mean max-memory?"),
        ("[tool.gradcheck_cli]\nstrict = true", "did you mean [tool.gradcheck-cli]?"),
        ("[tool.gradcheck-cli]\nstrict = 'false'", "strict: expected true or false"),
        ("[tool.gradcheck-cli]\ntimeout = nan", "above 0"),
        ("[tool.gradcheck-cli]\norder = 3", "from 1 to 2"),
        ("[tool.gradcheck-cli]\nignore = ['graph-cot']", "did you mean graph-cut?"),
        ("[tool.gradcheck-cli]\ntargets = [", "not valid TOML"),
        ("[[tool.gradcheck-cli]]", "must be a table"),
        ("[tool.gradcheck-cli]\n# größe".encode("cp1252"), "line 2: the text is not UTF-8"),
        ("[tool.gradcheck-cli]".encode("utf-16"), "line 1: the text is not UTF-8"),
        ("[tool.ruff", "not valid TOML: Expected ']'"),
    ],
)
def test_bad_configuration_names_the_cause(here, toml, advice):
    here.write("pyproject.toml", toml)
    with pytest.raises(UsageError) as error:
        config.find(here.folder)
    message = str(error.value).replace('"]"', "']'")  # tomli 2.0.0 quotes it the other way
    assert advice in message and message.startswith("pyproject.toml")


SCALARS = st.booleans() | st.integers() | st.floats() | typed("cuda", ":", "1", "/", "graph-cut", "float", "json")


@quick
@given(st.sampled_from(sorted(PARSERS)), SCALARS | st.lists(SCALARS, max_size=2))
def test_any_option_value_is_taken_or_refused(key, value):
    try:
        assert list(parse_options({key: value}, str)) == [key]
    except UsageError as error:
        assert str(error).startswith(f"{key}: ")


def test_captured_output_keeps_both_ends_within_bounds():
    capture = Capture()
    for chunk in (b"first\n", *[b"\xff" * 10_000] * 100, b"last\n"):
        capture.add(chunk)
    kept = capture.take()
    assert kept.startswith("first\n") and kept.endswith("last\n") and "996,011 bytes left out" in kept
    assert capture.take() == ""


def test_a_hang_on_the_backward_thread_is_preferred_to_the_caller_that_waits():
    dump = (
        "Thread 0x01 (most recent call first):\n"
        '  File "/w/gr\\xf6\\xdfe \\u5f62.py", line 9 in backward\n'
        "\nCurrent thread 0x02 (most recent call first):\n"
        f'  File "{find_spec("torch").origin}", line 8 in _engine_run_backward\n'
        '  File "/w/train.py", line 30 in <module>\n'
    )
    assert stacks.parse(dump) == [("/w/größe 形.py", 9, "backward")]


def test_a_crash_is_placed_in_the_users_code_or_else_in_the_library_that_it_called():
    library, own = "/v/site-packages/kernels/pool.py", "/w/train.py"
    machinery = [find_spec("numpy").origin, os.__file__, stacks.__file__, "<string>"]

    def files(*stack):
        return [place.file for place in stacks.locate([stacks.Frame(file, 1, "f") for file in stack], "here")]

    assert files(*machinery, library, own) == [own]
    assert files(*machinery, library) == [library]
    assert files(*machinery) == []
