"""Escaping users' text, so that it cannot move a terminal's cursor, break a document or command a CI runner."""

import html
import re

# Control characters, those that reorder or split a line, and those that XML forbids.
UNSAFE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
# What only styles a terminal's text: colours, the "erase to the end" that compilers put after each, and links.
STYLING = re.compile(r"\x1b\[[0-9;:]*m|\x1b\[0?K|\x1b\]8;[^\x07\x1b\n]*(?:\x07|\x1b\\)")
# GitHub obeys `::` at the start of a line, however far indented. It and Azure obey `##[` and `##vso[` anywhere.
COMMAND = re.compile(r"(?m)(?P<indent>^[^\S\n]*:)(?P<colon>:)|#(?=#(?:vso)?\[)")


def unstyled(text: str) -> str:
    return STYLING.sub("", text)


def printable(text: str) -> str:
    """Drop colour codes, and write every other unsafe character as its escape. Newlines stay."""
    text = unstyled(text).replace("\r\n", "\n").expandtabs(4)
    return UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def html_text(text: str) -> str:
    return html.escape(printable(text))


def for_log(text: str) -> str:
    """Break up with a backslash what a CI runner would take for a command."""
    return COMMAND.sub(lambda match: f"{match['indent']}\\:" if match["colon"] else "#\\", text)


def for_markup(document: str) -> str:
    """Disarm CI commands in XML or HTML. A character reference keeps the text as it was."""
    return COMMAND.sub(lambda match: f"{match['indent']}&#58;" if match["colon"] else "&#35;", document)


def for_json(document: str) -> str:
    """Disarm CI commands in JSON. No line starts with a colon there, and `#` occurs only inside strings."""
    return COMMAND.sub(lambda match: "\\u0023", document)
