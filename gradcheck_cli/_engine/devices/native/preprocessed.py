"""The preprocessor's output: whose each line is, and which line of its file each statement was written on.

A macro's arguments all come out on the macro's own line, and AT_DISPATCH takes whole functions as arguments. So the
tokens of such a line are matched with those of the file, and given back their lines.
"""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .compiler import ENCODING

LITERAL = r"""R"(?P<raw>\w*)\((?s:.*?)\)(?P=raw)"|"(?:\\.|[^"\\\n])*"|(?<![0-9a-fA-F])'(?:\\.|[^'\\\n])+'"""
_TOKEN = re.compile(rf"(?P<comment>//[^\n]*|/\*(?s:.*?)\*/)|{LITERAL}|\.?\d(?:[eEpP][-+]|[\w.'])*|\w+|\S")
_MARKER = re.compile(r'# (\d+) "(.*)"((?: \d)*)$')
ANCHOR = 3  # tokens that must agree for a match. Fewer are too often the macro's own
LONGEST_MATCH = 64  # tokens; it is only for choosing between places


class Line(NamedTuple):
    text: str
    file: str  # as the marker spells it
    number: int
    is_users: bool


class Token(NamedTuple):
    text: str
    line: int


def lines_of(text: str) -> list[Line]:
    """Return each line with its place. A marker is nobody's."""
    lines, file, number, is_users = [], "", 0, False
    for line in text.split("\n"):
        if marker := _MARKER.match(line):
            number, file = int(marker[1]), marker[2]
            is_users = "3" not in marker[3] and not file.startswith("<")  # 3 is for a system header
            lines.append(Line(line, file, number, False))
        else:
            lines.append(Line(line, file, number, is_users))
            number += 1
    return lines


def path_of(file: str) -> str:
    return re.sub(r"\\(.)", r"\1", file)


def quoted(path: str) -> str:
    return '"' + re.sub(r'([\\"])', r"\\\1", path) + '"'


def users_files(text: str) -> tuple[list[str], list[str]]:
    """Return the user's headers that were read, and all of the user's files that lines are charged to."""
    markers = [marker for marker in re.finditer(_MARKER.pattern, text, re.MULTILINE) if "3" not in marker[3]]
    system = {marker[2] for marker in re.finditer(_MARKER.pattern, text, re.MULTILINE) if "1 3" in marker[3]}
    own = [marker for marker in markers if marker[2] not in system and not marker[2].startswith("<")]
    read = {path_of(marker[2]) for marker in own if "1" in marker[3]}
    return sorted(read), sorted({os.path.normpath(path_of(marker[2])) for marker in own})


def with_own_lines(lines: list[Line]) -> list[Line]:
    """Split the lines that hold a macro's arguments of several lines, with markers between the pieces."""
    tokens_of = functools.cache(_tokens_of)
    filled = [index for index, line in enumerate(lines) if line.is_users and line.text.strip()[:1] not in "#"]
    result = [[line] for line in lines]
    for index, following in zip(filled, [*filled[1:], None], strict=False):
        line, after = lines[index], None if following is None else lines[following]
        if after and (after.file, after.number) == (line.file, line.number + 1):
            continue
        written = _invocation(tokens_of(line.file), line.number)
        goes_on = written and after and after.file == line.file and line.number < after.number < written[-1].line
        if written and not goes_on:
            result[index] = list(_split(line, written))
    return [line for pieces in result for line in pieces]


def _tokens_of(file: str) -> dict[int, list[Token]]:
    """Return the tokens of a file by their lines, without its directives."""
    try:
        text = Path(path_of(file)).read_text(**ENCODING)
    except OSError:
        return {}
    text = re.sub(r"(?m)^[ \t]*#.*", "", text)
    tokens: dict[int, list[Token]] = defaultdict(list)
    line, counted = 1, 0
    for match in _TOKEN.finditer(text):
        line, counted = line + text.count("\n", counted, match.start()), match.start()
        if not match["comment"]:
            tokens[line].append(Token(match[0], line))
    return tokens


def _invocation(tokens: dict[int, list[Token]], first: int) -> list[Token]:
    """Return the tokens from a line on until its parentheses are closed, if that is on a later line."""
    found: list[Token] = []
    depth = 0
    for line in range(first, max(tokens, default=0) + 1):
        found += tokens.get(line, ())
        depth += sum((token.text == "(") - (token.text == ")") for token in tokens.get(line, ()))
        if depth <= 0:
            return found if line > first else []
    return []


def _split(line: Line, written: list[Token]) -> Iterator[Line]:
    matches = list(_TOKEN.finditer(line.text))
    start, number = 0, line.number
    for index, own in _aligned([match[0] for match in matches], written):
        cut = matches[index].start()
        if own != number and (not cut or line.text[cut - 1] in " \t;{}(,"):
            yield line._replace(text=line.text[start:cut], number=number)
            yield Line(f'# {own} "{line.file}"', line.file, own, False)
            start, number = cut, own
    yield line._replace(text=line.text[start:], number=number)
    yield Line(f'# {line.number + 1} "{line.file}"', line.file, line.number + 1, False)


def _aligned(expanded: list[str], written: list[Token]) -> Iterator[tuple[int, int]]:
    """Yield the index of each expanded token that is also a written one, with that one's line."""
    texts = [token.text for token in written]
    places: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for place in range(len(texts)):
        places[tuple(texts[place : place + ANCHOR])].append(place)

    def rank(index: int, place: int) -> tuple[int, int]:
        """The longest match wins, and of equal ones the next after the last."""
        pairs = zip(expanded[index : index + LONGEST_MATCH], texts[place : place + LONGEST_MATCH], strict=False)
        length = next((i for i, (ours, theirs) in enumerate(pairs) if ours != theirs), LONGEST_MATCH)
        return -min(length, len(texts) - place), (place - expected) % len(texts)

    expected, is_matching = 0, False
    for index, text in enumerate(expanded):
        if not (is_matching and texts[expected : expected + 1] == [text]):
            candidates = places.get(tuple(expanded[index : index + ANCHOR]))
            if not (is_matching := bool(candidates)):
                # A statement that is a macro itself, as CUDA_KERNEL_LOOP is, goes with the line that has its name.
                if expected < len(written) and texts[expected - 1] in ";{}":
                    yield index, written[expected].line
                continue
            expected = min(candidates or (), key=functools.partial(rank, index))
        yield index, written[expected].line
        expected += 1
