"""Turning CUDA's syntax into C++, and the user's calls of torch into ones that can be watched, with no line moved."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from . import syntax
from .preprocessed import LITERAL, Line, lines_of, with_own_lines
from .syntax import NAME

_RECEIVER = rf"(?<![\w.:])(?<!->)({NAME})(?:\s*\.\s*contiguous\s*\(\s*\))?"
_POINTER_METHODS = r"(?:(?:const_|mutable_)?data_ptr|(?:generic_packed_|packed_)?accessor(?:32|64)?|data(?=\s*<))"
_ALLOCATION = rf"(?<![\w:])(?:::)?(?:at|torch)\s*::\s*empty(?:_like|_strided)?\s*\(|{_RECEIVER}\s*\.\s*new_empty\s*\("
_ALIGNMENT = re.compile(r"\b(?:alignas|__attribute__)\s*\(")
_PARALLEL = r"\b(?:at|torch)\s*::\s*()(?:parallel_for|parallel_reduce|get_num_threads|get_thread_num)\b"

# A simulated tensor is on the device PrivateUse1. The first group of each pattern is replaced.
_RENAMED = {
    r"\b(?:DeviceType|DispatchKey|Backend)\s*::\s*(CUDA)\b": "PrivateUse1",
    r"\bDispatchKey\s*::\s*(AutogradCUDA)\b": "AutogradPrivateUse1",
    r"\b(kCUDA)\b": "kPrivateUse1",
    r"\.\s*(cuda\s*\(\s*\))": "to(c10::kPrivateUse1)",
    _PARALLEL: "gradcheck_",
    r"(?<![\w.:])(?<!->)()parallel_for\s*\((?=[^;{]*\[[&=])": "gradcheck_",  # inside the namespace at
}


class Edit(NamedTuple):
    start: int
    end: int
    text: str


class Rewritten(NamedTuple):
    text: str
    has_thread_locals: bool
    has_serial_regions: bool  # OpenMP regions that run on one thread


def rewrite(preprocessed: str, *, is_c: bool, is_cuda: bool, has_openmp: bool) -> Rewritten:
    lines = with_own_lines(lines_of(preprocessed))
    lines = [line._replace(text=_openmp(line.text, has_openmp)) if line.is_users else line for line in lines]
    text, code = "\n".join(line.text for line in lines), _users_code(lines)
    edits = (
        [] if is_c else [*_renamings(code, text), *_tensor_names(code), *_allocations(code), *_unbounded_arrays(code)]
    )
    if is_cuda:
        edits += [*_kernels(code), *_launches(code), *_shared_variables(code), *_assembly(code)]
    has_thread_locals = bool(re.search(r"\b(?:thread_local|__thread)\b", code)) or "omp threadprivate" in text
    return Rewritten(_applied(text, edits), has_thread_locals, _ON_ONE_THREAD in text)


def _users_code(lines: list[Line]) -> str:
    """Return the same text with all but the user's own code as spaces, so that positions carry over."""
    is_code = (line.is_users and not line.text.lstrip().startswith("#") for line in lines)
    code = "\n".join(line.text if keep else " " * len(line.text) for line, keep in zip(lines, is_code, strict=True))
    return re.sub(LITERAL, lambda literal: re.sub(r"[^\n]", " ", literal[0]), code)


def _applied(text: str, edits: list[Edit]) -> str:
    pieces, done = [], 0
    for edit in sorted(edits, key=lambda edit: edit[:2]):
        if edit.start >= done:  # else it lies inside text that is dropped
            dropped = text[edit.start : edit.end].split("\n")[1:]
            kept = (f"\n{line}" if line.startswith("# ") else "\n" for line in dropped)
            pieces += [text[done : edit.start], edit.text, *kept]
            done = edit.end
    return "".join(pieces) + text[done:]


_ON_ONE_THREAD = " num_threads(1 + 0)"
_CLAUSE = r"\s*\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"


def _openmp(line: str, has_openmp: bool) -> str:
    """The threads of a parallel loop can run one after another. Those of other regions may wait for each other."""
    if not re.match(r"\s*#\s*pragma\s+omp\b", line):
        return line
    if not has_openmp:
        return ""
    if re.search(r"\bomp\s+parallel\s+for\b", line) and not re.search(r"\bordered\b", line):
        return re.sub(rf"\b(?:schedule|if){_CLAUSE}\s*,?", "", line)
    if re.search(r"\bomp\s+parallel\b", line):
        return re.sub(rf"\bnum_threads{_CLAUSE}\s*,?", "", line) + _ON_ONE_THREAD
    return line


def _renamings(code: str, text: str) -> Iterator[Edit]:
    for pattern, name in _RENAMED.items():
        yield from (Edit(*match.span(1), name) for match in re.finditer(pattern, code))
    for call in re.finditer(r"\b(?:Device(?:\s+\w+)?|device|to)\s*\(", code):
        if device := re.compile(r'\s*"(cuda)(?::\d+)?"').match(text, call.end()):
            yield Edit(*device.span(1), "sim")


def _tensor_names(code: str) -> Iterator[Edit]:
    """`x.data_ptr()` tells the runtime that its tensor is called x."""
    for match in re.finditer(rf"{_RECEIVER}(?=\s*\.\s*(?:template\s+)?{_POINTER_METHODS}\b)", code):
        if not code.endswith((".", "->", "::"), 0, syntax.trimmed(code, match.start())):
            yield Edit(*match.span(1), f'(::gradcheck::name_next_tensor("{match[1]}"), {match[1]})')


def _allocations(code: str) -> Iterator[Edit]:
    for match in re.finditer(_ALLOCATION, code):
        end = syntax.closing(code, match.end() - 1) + 1
        yield Edit(match.start(), match.start(), " ::gradcheck::blank(")
        yield Edit(end, end, ")")


def _unbounded_arrays(code: str) -> Iterator[Edit]:
    """Taking an address beyond an array is no access, and neither is running on from a first row into the next."""
    first_row = rf"(?<![\w.:])(?<!->)({NAME}\s*\[\s*0\s*\])(?=\s*\[)"
    for match in re.finditer(rf"[=(,]\s*&\s*({NAME})(?=\s*\[)|{first_row}", code):
        start, end = match.span(match.lastindex or 0)
        if not code.endswith((".", "->", "::"), 0, syntax.trimmed(code, start)):
            yield Edit(start, start, " ::gradcheck::unbounded(")
            yield Edit(end, end, ")")


def _kernels(code: str) -> Iterator[Edit]:
    """A kernel becomes a function that can describe itself, and that says when a thread has run to its end."""
    for match in re.finditer(r"\b__launch_bounds__\s*\(", code):
        yield Edit(match.start(), syntax.closing(code, match.end() - 1) + 1, " ")
    for match in re.finditer(r"\b__global__\b", code):
        yield Edit(*match.span(), " ")
        end = syntax.next_outside(code, match.end(), "{;")
        if code[end : end + 1] == "{":
            start = max(code.rfind(character, 0, match.start()) for character in ";{}") + 1
            yield Edit(end + 1, end + 1, _description(code[start:end]))
            yield Edit(close := syntax.closing(code, end), close, " ;::gradcheck::ran_to_end(); ")


def _description(head: str) -> str:
    bounds = ""
    if match := re.search(r"\b__launch_bounds__\s*\(", head):
        end = syntax.closing(head, match.end() - 1)
        bounds, head = f", {head[match.end() : end]}", head[: match.start()] + head[end + 1 :]
    close = head.rindex(")")
    start = syntax.opening(head, close, "(", ")")
    parameters = [syntax.before_default(parameter) for parameter in syntax.items(head[start + 1 : close])]
    name = re.findall(NAME, head[: syntax.template_arguments_start(head, start)])[-1]
    names = ",".join(syntax.declared(parameter)[0] for parameter in parameters)
    call = f'::gradcheck::describe<void({",".join(parameters)})>("{name}", "{names}"{bounds})'
    return f" if (gradcheck_is_describing) return {call}; ".replace("\n", " ")


def _launches(code: str) -> Iterator[Edit]:
    for match in re.finditer(r"(?<!operator)<<\s*<(?!<)", code):
        if end := re.compile(r">>\s*>(?=\s*\()").search(code, match.end()):
            start = _callee_start(code, match.start())
            unwatched = '__attribute__((no_sanitize("thread")))'
            yield Edit(start, start, f" ::gradcheck::launcher([&](auto&... gradcheck_arguments) {unwatched} {{ ")
            yield Edit(*match.span(), "(gradcheck_arguments...); })(")
            yield Edit(*end.span(), ")")


def _callee_start(code: str, end: int) -> int:
    """Return where the expression begins that names a kernel, such as `ops::scale<T>` or `(*table[i])`."""
    while True:
        end = syntax.template_arguments_start(code, end)
        if code[end - 1] == ")":
            return syntax.opening(code, end - 1, "(", ")")
        if code[end - 1] == "]":
            end = syntax.opening(code, end - 1, "[", "]")
            continue
        while code[end - 1].isalnum() or code[end - 1] == "_":
            end -= 1
        before = syntax.trimmed(code, end)
        joint = next((joint for joint in ("::", "->", ".") if code.endswith(joint, 0, before)), None)
        if joint is None:
            return end
        end = before - len(joint)
        if not re.match(r"[\w>\]]", code[end - 1]):
            return end


def _shared_variables(code: str) -> Iterator[Edit]:
    """The declaration becomes a typedef, and each of its names a reference to the runtime's memory."""
    for number, match in enumerate(re.finditer(r"\b__shared__\b", code)):
        start = max(code.rfind(character, 0, match.start()) for character in ";{}") + 1
        end = syntax.next_outside(code, match.end(), ";")
        declaration = syntax.without_bodies(code[start:end])
        yield Edit(*match.span(), "typedef")
        for word in re.finditer(r"\b(?:extern|static)\b", declaration):
            yield Edit(start + word.start(), start + word.end(), " ")
        for alignment in _ALIGNMENT.finditer(declaration):
            close = syntax.closing(declaration, alignment.end() - 1) + 1
            yield Edit(start + alignment.start(), start + close, " ")
            declaration = declaration[: alignment.start()].ljust(close) + declaration[close:]
        maker = "extern_shared" if re.search(r"\bextern\b", declaration) else "shared"
        for declarator in syntax.items(declaration):
            name, at = syntax.declared(declarator)
            alias = f"gradcheck_shared_{number}_{name}"
            yield Edit(start + at, start + at + len(name), alias)
            yield Edit(end + 1, end + 1, f' static auto& {name} = ::gradcheck::{maker}<{alias}>("{name}");')
            start += len(declarator) + 1


def _assembly(code: str) -> Iterator[Edit]:
    """Inline PTX would be handed to the host's assembler. It stops a kernel only if it is reached."""
    for match in re.finditer(r"\b(?:asm|__asm__|__asm)\s*(?:volatile|__volatile__)?\s*\(", code):
        yield Edit(match.start(), syntax.closing(code, match.end() - 1) + 1, '::gradcheck::unsimulated("inline PTX")')
