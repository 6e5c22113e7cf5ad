"""Whose fault a compiler's error is: the source's, or that of what stands in for CUDA."""

import linecache
import os
import re
from collections.abc import Collection

from ...._model.paths import shown
from ...util.source import Site
from .errors import Beyond, CompileError

_ERROR = re.compile(r"^(.*?):(\d+):(?:\d+:)? (?:fatal )?error: (.*)", re.MULTILINE)
_PLACE = re.compile(r"^(?:In file included from | +from )?(.*?):(\d+)[:,]", re.MULTILINE)
# The names that CUDA, its libraries or torch's headers for it may declare, and our own.
_LIBRARIES = "blas|dnn|fft|rand|solver|sparse|tlass"
_CUDA = re.compile(
    rf"\b(?:__\w+|cuda(?:[A-Z_]\w*)?|cu(?:{_LIBRARIES}|[A-Z])\w*|CU(?:DA|DART|B|{_LIBRARIES.upper()})_\w+|CU[a-z]\w+"
    r"|cub|cute|thrust|cooperative_groups|cg|w?mma|nv(?:cuda|rtc|tx|_bfloat)\w*|(?:tex|surf)(?:\dD|ture|ace)\w*"
    r"|TH(?:C|Float|Double)\w*|AT_\w+|C10_\w+|\w*[aA]tomic[A-Z]\w*|gradcheck\w*|make_\w+\d|half2?|h2\w+|dim3|clock64"
    r"|u?(?:char|short|int|long|longlong|float|double)[1-4]|u?ll(?:min|max)|sm_\d\w*"
    r"|(?:erfc?inv|erfcx|normcdfinv|r?norm[34]d|rhypot|cyl_bessel_i\d|sincospi)f?)\b"
)
# A syntax error may come from a keyword of CUDA's that the rewriter does not know, or from what nvcc lets pass.
_STRANGE_SYNTAX = re.compile(
    r"\b__(?!(?:global|device|host|shared|restrict|forceinline|constant)__)\w+__\b|(?:\.|->|::)\s*\w+\s*<\w|>>>\s*\(.*\{"
)
# nvcc reads templates more leniently than g++, and what the prelude declares may clash with the source's own.
_LENIENT = re.compile(
    r"need 'typename'|ambigu|narrowing|jump to|redefinition|conflict|redeclar|non-template|no arguments to"
    r"|unresolved overloaded|shadows template|is not captured|constant expression|explicit specialization"
)
_TORCHS = re.compile(r"'(?:[\w ]+ )?(?:torch|at|c10|std|py|pybind11|caffe2)\b|incomplete type|'(?:TORCH|HANDLE|END)_")


def may_need_whole_torch(output: str) -> bool:
    """Tell whether the first error may be about something that torch/extension.h has and the prelude lacks."""
    error = _ERROR.search(output)
    return bool(error and _TORCHS.search(error[3]) and re.search("member of|declared|name a|incomplete", error[3]))


def error_of(output: str, source: str, users: Collection[str] | None) -> CompileError | Beyond:
    """Return the error for a source that did not compile. `users` are its own files, if they are known yet."""
    if (error := _ERROR.search(output)) is None:
        return Beyond(f"the compiler failed on {shown(source)}: {(output.strip().splitlines() or [''])[-1]}")
    file, line, message = os.path.normpath(error[1]), int(error[2]), error[3]
    is_own = users is None or file in users
    if not is_own:
        places = ((os.path.normpath(place[1]), int(place[2])) for place in _PLACE.finditer(output))
        file, line = next((place for place in places if place[0] in (users or ())), (file, line))
    if message.startswith("expected"):
        is_ours = _STRANGE_SYNTAX.search(linecache.getline(file, line))
    else:
        is_ours = _CUDA.search(message.partition("; did you mean")[0]) or _LENIENT.search(message)
    if is_own and not is_ours:
        return CompileError(message, Site(file, line))
    return Beyond(
        f"{shown(file)}:{line} uses what the simulated device cannot build ({message[:200]}); check it on a GPU"
    )
