"""Building, caching and choosing the native kernels."""

import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from gradcheck_cli.ops._backends import build
from tests.support.ops_strategies import PATIENCE_SECONDS
from tests.support.paths import PROGRAMS, ROOT

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the kernels are built on POSIX systems only")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache, and a source that compiles in no time."""
    sources = tmp_path / "the sources"
    sources.mkdir()
    (sources / "kernels.cpp").write_text('extern "C" __attribute__((visibility("default"))) int answer() { return 7; }')
    monkeypatch.setattr(build, "_SOURCES", sources)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caché home"))
    return tmp_path / "caché home" / "gradcheck-cli"


def load():
    return build.Loader(PATIENCE_SECONDS).library()


def run_python(*arguments, **environment):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def test_a_cached_build_needs_no_compiler(compiler, cache, monkeypatch):
    assert load().answer() == 7
    monkeypatch.setenv("PATH", "")
    assert load().answer() == 7


def test_a_changed_source_is_built_anew(compiler, cache):
    load()
    source = build._SOURCES / "kernels.cpp"
    source.write_text(source.read_text().replace("7", "8"))
    assert load().answer() == 8


def test_concurrent_first_uses_leave_one_whole_library(compiler, cache):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: load().answer(), range(4))) == [7] * 4
    assert [each.suffix for each in cache.iterdir()] == [".so"]


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: data[:4096] + bytes(len(data) - 4096)],
    ids=["cut short", "empty", "zeroed"],
)
def test_a_damaged_library_is_replaced(compiler, cache, tmp_path, monkeypatch, damage):
    load()
    (library,) = cache.iterdir()
    # A copy in another cache, since this process has the first one mapped.
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
    copy = tmp_path / "other" / cache.name / library.name
    copy.parent.mkdir(parents=True)
    copy.write_bytes(damage(library.read_bytes()))
    assert load().answer() == 7
    assert [each.stat().st_size for each in copy.parent.iterdir()] == [library.stat().st_size]


def test_a_cache_that_cannot_be_written_is_done_without(compiler, cache):
    cache.parent.write_text("a file where the folder should be")
    assert load().answer() == 7


def test_a_user_with_no_home_gets_a_temporary_cache(compiler, cache, tmp_path, monkeypatch):
    def unknown(uid):
        raise KeyError(uid)

    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setattr("pwd.getpwuid", unknown)
    monkeypatch.chdir(tmp_path)
    assert load().answer() == 7
    assert os.listdir(tmp_path) == ["the sources"]


def test_a_failed_build_warns_and_keeps_the_messages(compiler, cache):
    (build._SOURCES / "kernels.cpp").write_text("#error on purpose")
    with pytest.warns(RuntimeWarning, match="portable path.*could not build.*messages are in"):
        assert load() is None
    (log,) = cache.iterdir()
    assert "on purpose" in log.read_text()


@pytest.mark.parametrize("succeeds", [True, False])
def test_a_slow_build_is_picked_up_by_the_process_that_began_it(compiler, cache, tmp_path, monkeypatch, succeeds):
    gate = tmp_path / "gate"
    os.mkfifo(gate)
    monkeypatch.setenv(
        "CXX", shlex.join(["sh", "-c", 'cat "$0" && exec "$@"', str(gate), compiler if succeeds else "false"])
    )
    loader = build.Loader(wait=0.01)
    with pytest.warns(RuntimeWarning, match="still being built") as said:
        assert [loader.library(), loader.library()] == [None, None]
    assert len(said) == 1
    gate.write_text("go")
    build._builds[-1].wait(PATIENCE_SECONDS)
    if succeeds:
        assert loader.library().answer() == 7
    else:
        with pytest.warns(RuntimeWarning, match="could not build") as said:
            assert [loader.library(), loader.library()] == [None, None]
        assert len(said) == 1


USE_EVERY_OP = PROGRAMS / "ops" / "use_every_op.py"


def test_without_a_compiler_the_ops_say_so_once_and_import_nothing_slow(tmp_path):
    printed = run_python(str(USE_EVERY_OP), CXX="no-such-compiler", XDG_CACHE_HOME=str(tmp_path))
    assert printed.split() == ["warned", "portable"]


def test_the_native_path_imports_nothing_slow(loader):
    assert run_python(str(USE_EVERY_OP), GRADCHECK_CLI_NATIVE="1").split() == ["native"]


def test_each_instruction_set_has_its_own_build(compiler, cache, monkeypatch):
    if torch.backends.cpu.get_cpu_capability() not in ("AVX512", "AVX2"):
        pytest.skip("this processor has one instruction set")
    source = build._SOURCES / "kernels.cpp"
    source.write_text(source.read_text().replace("return 7;", "\n#ifdef __AVX2__\nreturn 8;\n#endif\nreturn 7;"))
    assert load().answer() == 8
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    assert load().answer() == 7


@pytest.mark.skipif(sys.platform != "linux", reason="preloads the sanitizer in the Linux way")
@pytest.mark.thorough
def test_the_kernels_run_clean_under_the_sanitizers(compiler):
    if "clang" in subprocess.run([compiler, "--version"], capture_output=True, text=True).stdout:
        pytest.skip("preloads GCC's sanitizer runtime")

    def runtime(name):
        found = subprocess.run([compiler, f"-print-file-name={name}"], capture_output=True, text=True).stdout.strip()
        return found if os.path.isabs(found) else pytest.skip(f"the compiler has no {name}")

    tests = str(Path(__file__).with_name("test_kernels.py"))
    report = run_python(
        # With its output captured, a sanitizer's report would be lost with the process.
        *("-m", "pytest", "-qsx", "-p", "no:cacheprovider", "-k", "not narrower", tests),
        CXX=f"{compiler} -g -fsanitize=address,undefined -fno-sanitize-recover=all",
        # The sanitizer must find the C++ runtime as it starts, or it dies at torch's first exception.
        LD_PRELOAD=f"{runtime('libasan.so')} {runtime('libstdc++.so')}",
        ASAN_OPTIONS="detect_leaks=0",
    )
    assert "passed" in report
    assert "skipped" not in report
