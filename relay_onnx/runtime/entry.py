"""A library's entry, as native/format.h declares it."""

import ctypes
import enum
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char, c_int, c_int64, c_size_t, c_void_p


class Cause(enum.IntEnum):
    BAD_INPUT = 1
    OUT_OF_MEMORY = 2
    GPU_FAULT = 3


class Failure(ctypes.Structure):
    _fields_ = (("cause", c_int), ("message", c_char * 2048))

    def __str__(self) -> str:
        return str(self.message.decode(errors="replace"))


class Tensor(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("size", c_size_t), ("rank", c_int), ("shape", POINTER(c_int64)))


class Call(ctypes.Structure):
    _fields_ = (
        ("inputs", POINTER(Tensor)),
        ("outputs", POINTER(Tensor)),
        ("is_on_gpu", POINTER(c_bool)),
        ("keeps_last_outputs", c_bool),
    )


class Entry(ctypes.Structure):
    _fields_ = (
        ("create", CFUNCTYPE(c_void_p, c_void_p, c_int, POINTER(Failure))),
        ("share", CFUNCTYPE(c_void_p, c_void_p)),
        ("destroy", CFUNCTYPE(None, c_void_p)),
        ("ports", c_void_p),
        ("run", CFUNCTYPE(c_void_p, c_void_p, c_void_p)),
        ("lend", CFUNCTYPE(c_void_p, c_void_p, c_int)),
        ("take_back", CFUNCTYPE(None, c_void_p, c_void_p)),
    )


class StateEntry(ctypes.Structure):
    _fields_ = (
        ("count", c_void_p),
        ("port", c_void_p),
        ("create", CFUNCTYPE(c_void_p, c_void_p)),
        ("destroy", CFUNCTYPE(None, c_void_p)),
        ("copy", CFUNCTYPE(c_void_p, c_void_p, c_void_p, c_void_p)),
        ("set", CFUNCTYPE(c_void_p, c_void_p, c_void_p, c_int, POINTER(Tensor))),
        ("get", CFUNCTYPE(c_void_p, c_void_p, c_void_p, c_int, POINTER(Tensor))),
        ("run", CFUNCTYPE(c_void_p, c_void_p, c_void_p, c_void_p)),
    )
