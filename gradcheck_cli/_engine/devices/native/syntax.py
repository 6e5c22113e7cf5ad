"""Finding brackets, lists and declared names in C++ whose strings and comments are blanked out."""

import re

NAME = r"[A-Za-z_]\w*"
_CLOSERS = {"(": ")", "[": "]", "{": "}"}


def closing(code: str, start: int) -> int:
    """Return the position of the bracket that closes the one at `start`."""
    opener, depth = code[start], 0
    for match in re.compile(re.escape(opener) + "|" + re.escape(_CLOSERS[opener])).finditer(code, start):
        depth += 1 if match[0] == opener else -1
        if not depth:
            return match.start()
    return len(code) - 1


def opening(code: str, end: int, opener: str, closer: str) -> int:
    """Return the position of the bracket that the one at `end` closes. Parentheses between them are passed over."""
    depth, at = 0, end
    while at >= 0:
        if opener != "(" and code[at] == ")":
            at = opening(code, at, "(", ")")
        depth += (code[at] == closer) - (code[at] == opener)
        if not depth:
            return at
        at -= 1
    return 0


def trimmed(code: str, end: int) -> int:
    while end and code[end - 1].isspace():
        end -= 1
    return end


def template_arguments_start(code: str, end: int) -> int:
    """Return the end of the name that comes before `end`, with its template arguments left off."""
    end = trimmed(code, end)
    return trimmed(code, opening(code, end - 1, "<", ">")) if code[end - 1] == ">" else end


def next_outside(code: str, at: int, wanted: str) -> int:
    """Return the position of the next wanted character that is inside no brackets."""
    while at < len(code) and code[at] not in wanted:
        at = (closing(code, at) if code[at] in _CLOSERS else at) + 1
    return at


def without_bodies(declaration: str) -> str:
    """Blank out the members of a union or a struct that the declaration defines."""
    while (start := declaration.find("{")) >= 0:
        end = closing(declaration, start) + 1
        declaration = declaration[:start].ljust(end) + declaration[end:]
    return declaration


def items(declarations: str) -> list[str]:
    """Split at the commas that are inside no brackets and no template's arguments."""
    items, start, angles, at = [], 0, 0, 0
    while (at := next_outside(declarations, at, ",<>")) < len(declarations):
        angles += (declarations[at] == "<") - (declarations[at] == ">")
        if declarations[at] == "," and angles <= 0:
            items.append(declarations[start:at])
            start = at + 1
        at += 1
    return [*items, declarations[start:]]


def before_default(parameter: str) -> str:
    default = re.search(r"(?<![=!<>])=(?!=)", parameter)
    return parameter[: default.start()] if default else parameter


def declared(declarator: str) -> tuple[str, int]:
    """Return the name that a declarator declares, and where it is."""
    names = list(re.finditer(NAME, declarator[: next_outside(declarator, 0, "[")]))
    return (names[-1][0], names[-1].start()) if names else ("", 0)
