"""The runtime's library as Python sees it. The structures are those of runtime/events.h."""

import ctypes
import enum
from ctypes import (
    POINTER,
    Structure,
    c_bool,
    c_char_p,
    c_int,
    c_int64,
    c_size_t,
    c_uint,
    c_uint8,
    c_uint16,
    c_uint32,
    c_uint64,
    c_void_p,
    py_object,
)

THREAD_BITS = 10
NO_THREAD = 2**32 - 1


class Kind(enum.IntEnum):
    STORED = 0
    NON_FINITE = enum.auto()
    BLANK = enum.auto()
    UNDEFINED_LANE = enum.auto()
    STRAY = enum.auto()
    RACE = enum.auto()
    LOCKSTEP = enum.auto()
    SKIPPED_BARRIER = enum.auto()
    OTHER_BARRIER = enum.auto()
    ABSENT_LANE = enum.auto()
    WRONG_SPACE = enum.auto()
    PAST_AN_ARRAY = enum.auto()
    FAILED_CHECK = enum.auto()
    UNMAPPED = enum.auto()
    MISALIGNED = enum.auto()
    TRAP = enum.auto()
    WRONG_TYPE = enum.auto()
    UNSIMULATED = enum.auto()
    UNBUILT = enum.auto()
    REFUSED = enum.auto()


class Space(enum.IntEnum):
    UNUSED = 0
    DEVICE = enum.auto()
    HOST = enum.auto()
    MANAGED = enum.auto()
    SHARED = enum.auto()


class Touch(Structure):
    _fields_ = (("time", c_uint32), ("thread", c_uint32), ("site", c_uint16), ("verb", c_uint8), ("flags", c_uint8))


class Array(Structure):
    _fields_ = (("name", c_char_p), ("bytes", c_size_t), ("element", c_size_t), ("extents", c_size_t * 3))


class Event(Structure):
    _fields_ = (
        *(("kind", c_int), ("touch", Touch), ("other", Touch), ("slot", c_int), ("space", c_int), ("argument", c_int)),
        *(("offset", c_int64), ("width", c_int64), ("array", Array), ("text", c_char_p)),
    )


class LaunchRecord(Structure):
    _fields_ = (
        *(("name", c_char_p), ("parameters", c_char_p), ("grid", c_uint * 3), ("block", c_uint * 3)),
        *(("shared_bytes", c_size_t), ("site", c_uint16)),
    )


PointerOf = ctypes.CFUNCTYPE(c_void_p, py_object, c_char_p, c_uint16)
LeftBlank = ctypes.CFUNCTYPE(None, py_object, c_uint16)
BeforeLaunch = ctypes.CFUNCTYPE(None)
Report = ctypes.CFUNCTYPE(c_void_p, POINTER(LaunchRecord), POINTER(Event), c_size_t)


class Callbacks(Structure):
    _fields_ = (
        ("pointer_of", PointerOf),
        ("left_blank", LeftBlank),
        ("before_launch", BeforeLaunch),
        ("report", Report),
    )


_SIGNATURES = {
    "connect": (c_bool, POINTER(Callbacks)),
    "loaded": (None, c_char_p, c_bool),
    "adopt": (c_int, c_void_p, c_bool, c_size_t, c_bool, c_uint64),
    "evict": (None, c_void_p),
    "holds": (c_bool, c_void_p),
    "begin_log": (None, c_bool, c_bool),
    "flush": (None,),
    "mark": (None, c_uint16),
    "fill_lanes": (None, c_uint16),
    "fill_shared": (None, c_int),
    "call_of": (c_char_p, c_uint16, c_int, POINTER(c_uint64)),
}


def open_runtime(path: str) -> ctypes.PyDLL:
    """Load the library, whose functions keep the interpreter's lock while they run."""
    library = ctypes.PyDLL(path)
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, f"gradcheck_{name}")
        function.restype, function.argtypes = result, arguments
    return library
