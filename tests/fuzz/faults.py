"""Compilers with a planted fault, which the net must catch."""

import os
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np

import relay_onnx
from relay_onnx.backends.cpu import winograd
from relay_onnx.passes import tidying
from relay_onnx.schedule import fusion, segments
from tests.fuzz.case import walk
from tests.fuzz.trial import Compiler


@dataclass(frozen=True)
class Faulty(Compiler):
    patch: Callable | None = None

    def __call__(self, model):
        with self.patch():
            return super().__call__(model)


def winograd_weights_off_by_a_thousandth():
    transforms = {size: matrix.copy() for size, matrix in winograd._WEIGHT_TRANSFORMS.items()}
    for matrix in transforms.values():
        matrix[-1, -1] *= 1.001
    return mock.patch.object(winograd, "_WEIGHT_TRANSFORMS", transforms)


def fusion_takes_any_use_for_an_epilogue():
    """Even one that reads only a part of a kernel's result, or reads it twice."""
    passed_on = fusion._passed_on

    def careless(*arguments):
        demand = passed_on(*arguments)
        return replace(demand, is_one_to_one=True) if isinstance(demand, fusion._Access) else demand

    return mock.patch.object(fusion, "_passed_on", careless)


def layout_overlooks_axes_of_two():
    def drop_idle_transpose(node, x):
        long_axes = [axis for axis in node.params["axes"] if x.shape[axis] not in (1, 2)]
        return x.reshape(*node.output.shape) if long_axes == sorted(long_axes) else None

    return mock.patch.object(tidying, "_drop_idle_transpose", drop_idle_transpose)


def arena_frees_a_step_early():
    plan = segments.plan_arena

    def hasty(lifetimes):
        return plan({value: (birth, max(birth, death - 1)) for value, (birth, death) in lifetimes.items()})

    return mock.patch.object(segments, "plan_arena", hasty)


@dataclass(frozen=True)
class Allergic(Compiler):
    """Reacts to one operator. Other models get outputs that are wrong, which reduction must not take for the fault."""

    op_type: str = ""
    reaction: Callable | None = None

    def __call__(self, model):
        if any(node.op_type == self.op_type for node in walk(model.graph.node)):
            self.reaction()
        return lambda feeds: [np.zeros(0)]


def refuse():
    raise relay_onnx.UnsupportedError("not this one")


def crash():
    os.kill(os.getpid(), signal.SIGKILL)


def hang():
    threading.Event().wait()
