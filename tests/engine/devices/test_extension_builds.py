"""The parts of a checked build that need no compiler: the rewriter, the cache, and whose fault an error is."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradcheck_cli._engine.devices.native import binaries, cache, diagnostics, errors, preprocessed, syntax
from gradcheck_cli._engine.devices.native.rewrite import rewrite

STATEMENTS = [
    "ops :: scale < T , ( 2 > 1 ) > <<< dim3 ( n >> 1 ) , 32 >>> ( x , y ) ;",
    "( * table [ i ] ) << < 1 , 1 >> > ( ) ;",
    "extern __shared__ __attribute__ ( ( aligned ( 16 ) ) ) char bytes [ ] ;",
    "static __shared__ Pair < int , float > first [ N ] [ 2 ] , * second ;",
    "__shared__ union { int a ; float b ; } both ;",
    'asm volatile ( "mov.u32 %0, %laneid;" : "=r" ( lane ) ) ;',
    "auto y = at :: empty ( { 2 , 3 } , x . options ( ) . device ( at :: kCUDA ) ) ;",
    "f ( x . contiguous ( ) . data_ptr < float > ( ) , self -> y . data_ptr ( ) ) ;",
    "template < int N > __global__ void __launch_bounds__ ( N ) k ( Pair < A , B > p , int n = 1 ) { }",
]


def rewritten(text, file="a.cu"):
    return rewrite(f'# 1 "{file}"\n{text}', is_c=False, is_cuda=True, has_openmp=True).text


def lines_of_words(text):
    lines = (line for line in preprocessed.lines_of(text) if line.is_users)
    return [(word, line.number) for line in lines for word in re.findall(r"\bmark\d+", line.text)]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.sampled_from(STATEMENTS), min_size=1, max_size=4), st.randoms())
def test_no_line_moves_and_no_cuda_syntax_is_left(statements, random):
    source = " ".join(f"{statement} mark{i} ;" for i, statement in enumerate(statements))
    pieces = re.findall(r'"[^"]*"|\S+', source)
    source = "".join(piece + random.choice([" ", " ", "\n", "\n\n  "]) for piece in pieces)
    result = rewritten(source)
    assert lines_of_words(result) == lines_of_words(f'# 1 "a.cu"\n{source}')
    assert not re.search(r"<<\s*<|__shared__|__global__|__launch_bounds__|kCUDA|\basm\b", result)
    assert all(result.count(opener) == result.count(closer) for opener, closer in ("()", "{}", "[]"))


@pytest.mark.parametrize("text", ['puts("k<<<1, 1>>>(); __shared__ kCUDA");', "out << x << y; a = b >> c >> (d);"])
def test_strings_and_shifts_stay_as_they_are(text):
    assert rewritten(text).endswith(text)


def test_a_system_header_stays_as_it_is():
    text = '# 1 "torch.h" 1 3\nauto device = kCUDA;'
    assert rewritten(text).endswith(text)


def test_a_declaration_gives_its_names():
    declaration = "Pair<int, float> first[N + 1][2], *second"
    assert [syntax.declared(item)[0] for item in syntax.items(declaration)] == ["first", "second"]


def test_the_statements_of_a_macros_argument_get_their_own_lines(tmp_path):
    (file := tmp_path / "a.cu").write_text("DISPATCH(x, [&] {\n  f(mark1);  // (\n\n  f(mark2);\n  f(mark1);\n});\n")
    body = "[&] { f(mark1); f(mark2); f(mark1); }"
    result = rewritten(f"switch (x) {{ case 1: {body}(); case 2: {body}(); }}\n\n\n\n\n;", file)
    assert lines_of_words(result) == [("mark1", 2), ("mark2", 4), ("mark1", 5)] * 2


@pytest.mark.parametrize(
    ("file", "message", "kind"),
    [
        ("/a.cu", "'idx' was not declared in this scope; did you mean '__idx'?", errors.CompileError),
        ("/a.cu", "expected ';' before '__syncthreads'", errors.CompileError),
        ("/a.cu", "'THREADS' was not declared in this scope", errors.CompileError),
        ("/a.cu", "'cu_seqlens' was not declared in this scope", errors.CompileError),
        ("/a.cu", "glm/glm.hpp: No such file or directory", errors.CompileError),
        ("/a.cu", "'__dp4a' was not declared in this scope", errors.Beyond),
        ("/a.cu", "'BlockRadixSort' is not a member of 'cub'", errors.Beyond),
        ("/a.cu", "need 'typename' before 'T::type' because 'T' is a dependent scope", errors.Beyond),
        ("/ours.h", "no match for 'operator+'", errors.Beyond),
    ],
)
def test_a_gap_of_ours_is_never_the_users_fault(file, message, kind):
    error = diagnostics.error_of(f"{file}:7:3: error: {message}\n", "/a.cu", ["/a.cu"])
    assert type(error) is kind and message in str(error)


def test_a_library_that_nvcc_built_is_known_by_its_symbols(tmp_path):
    for name, content in {"gpu": b"libc10.so\0__cudaRegisterFatBinary", "cpu": b"libc10.so", "empty": b""}.items():
        (tmp_path / name).write_bytes(content)
        assert binaries.is_for_cuda(str(tmp_path / name)) == (name == "gpu")


@pytest.fixture
def made(tmp_path, monkeypatch):
    """An empty cache. The list gets each entry that is made."""
    monkeypatch.setattr(cache, "root", lambda: tmp_path)
    monkeypatch.setattr(cache, "_confirmed", set())
    return []


def entry(made, key):
    return cache.entry(cache.path_of("part", key), lambda folder: made.append((folder / "file").write_text(key * 1000)))


def test_an_entry_is_made_once_by_many(made):
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: entry(made, "a"), range(8)))) == len(made) == 1


@pytest.mark.parametrize("damage", ["file", cache.SEAL])
def test_a_damaged_entry_is_made_again(made, damage):
    (entry(made, "a") / damage).write_text("a" * 999)
    cache._confirmed.clear()
    assert (entry(made, "a") / "file").read_text() == "a" * 1000 and len(made) == 2


def test_the_oldest_entries_go_when_the_cache_is_full(made, monkeypatch):
    folders = [entry(made, key) for key in "abc"]
    for age, folder in enumerate(folders[:2]):
        os.utime(folder, (age, age))
    size = sum(path.stat().st_size for path in (folders[0], *folders[0].iterdir()))
    monkeypatch.setattr(cache, "MAX_BYTES", 2.5 * size)
    cache.prune()
    assert [folder.exists() for folder in folders] == [False, True, True]
