"""From the runtime's numbers for places in compiled code to the user's lines."""

import ctypes
import itertools
import os
import re
import subprocess
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ...util.source import Site
from .compiler import ENCODING


class Call(NamedTuple):
    library: str
    offset: int


class Lines:
    """Looks each place up once, with addr2line."""

    def __init__(self, runtime: ctypes.PyDLL) -> None:
        self.users_files: set[str] = set()
        self._runtime = runtime
        self._stacks: dict[int, list[Site]] = {0: []}
        self._calls: dict[Call, list[Site]] = {}

    def look_up(self, numbers: Iterable[int]) -> None:
        """Learn several places at once, which is far quicker than one at a time."""
        new = {number: list(self._calls_of(number)) for number in numbers if number not in self._stacks}
        offsets = defaultdict(list)
        for call in {call for calls in new.values() for call in calls} - self._calls.keys():
            offsets[call.library].append(call.offset)
        for library, wanted in offsets.items():
            self._calls |= {Call(library, offset): sites for offset, sites in _resolved(library, wanted)}
        for number, calls in new.items():
            self._stacks[number] = [site for call in calls for site in self._calls.get(call, ())]

    def own(self, number: int) -> list[Site]:
        """Return the user's lines that led to a place, the innermost first."""
        self.look_up([number])
        return [site for site in self._stacks[number] if site.file in self.users_files]

    def innermost(self, number: int) -> Site | None:
        return next(iter(self.own(number)), None)

    def is_written_out(self, number: int) -> bool:
        """Tell whether the place is on a line of the user's itself, and not in a function of a header's."""
        return self.own(number)[:1] == self._stacks[number][:1] != []

    def _calls_of(self, number: int) -> Iterator[Call]:
        offset = ctypes.c_uint64()
        for depth in itertools.count():
            if (library := self._runtime.gradcheck_call_of(number, depth, ctypes.byref(offset))) is None:
                return
            yield Call(os.fsdecode(library), offset.value)


def _resolved(library: str, offsets: list[int]) -> Iterator[tuple[int, list[Site]]]:
    """Yield each offset with its line, and those of the functions that it was inlined into."""
    command = ["addr2line", "--addresses", "--inlines", "--functions", "--demangle", "--exe", library]
    text = subprocess.run(command, input="\n".join(map(hex, offsets)), capture_output=True, **ENCODING).stdout
    for block in re.split(r"(?m)^(?=0x[0-9a-f]{16}$)", text)[1:]:
        address, *lines = block.splitlines()
        places = (re.fullmatch(r"(.*):(\d+)(?: \(discriminator \d+\))?", place) for place in lines[1::2])
        pairs = zip(lines[::2], places, strict=False)
        yield int(address, 16), [Site(os.path.normpath(m[1]), int(m[2]), _short(name)) for name, m in pairs if m]


def _short(function: str) -> str:
    """Return the bare name of a function, or of the one around a lambda. It is empty if there is none."""
    function = function.replace("(anonymous namespace)::", "")
    while (shorter := re.sub(r"<[^<>]*>", "", function)) != function:
        function = shorter
    name = re.split(r"[ :]", function.partition("(")[0])[-1].partition(".")[0]
    return "" if name.startswith(("operator", "?")) else name
