"""What a pass has added to a module and we have no kernel for. TVM's own pipeline compiles it."""

from collections.abc import Mapping
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, s_tir, tirx
from tvm.relax import vm_build

from relay_onnx.core import Node
from relay_onnx.kernels.choices import Choices, Knobs

TRACE = "trace"
"""The one knob of such a kernel: the steps that schedule it, as MetaSchedule records them."""


def compile_foreign(mod: Any, nodes: Mapping[str, Node], builder: Any, target: Any, choices: Choices) -> list[Any]:
    """Add the nodes' functions to the program, and give the modules that hold their kernels."""
    rest = tvm.IRModule(
        {name: function for name, function in mod.functions.items() if name.name_hint != "main"}, attrs=mod.attrs
    )
    for name, node in nodes.items():
        rest[name] = node.params["function"].with_attr("global_symbol", name)
    with target:
        rest = relax.transform.DeadCodeElimination()(relax.transform.Normalize()(rest))
        if choices.wanted or choices.is_trial:
            rest = _scheduled(rest, nodes, choices)
        rest = vm_build._vmcodegen(builder, relax.get_pipeline("default")(rest))
    kernels = vm_build._filter_tir(rest)
    return [*([tirx.build(kernels, target)] if kernels else []), *mod.attrs.get("external_mods", [])]


def _scheduled(mod: Any, nodes: Mapping[str, Node], choices: Choices) -> Any:
    for step in (relax.backend.DispatchSampling(), relax.backend.DispatchSortScan(), relax.transform.LegalizeOps()):
        mod = step(mod)
    kernels = {}
    for variable, function in list(mod.functions.items()):
        if isinstance(function, tirx.PrimFunc):
            kernels[variable] = kernel = f"tir {tvm_ffi.structural_hash(function):016x}"
            choices.unscheduled[kernel] = function
            mod[variable] = _traced(function, choices.made.setdefault(kernel, Knobs(choices.wanted.get(kernel, {}))))
    for name, node in nodes.items():
        called = [kernels[variable] for variable in relax.analysis.all_global_vars(mod[name]) if variable in kernels]
        if choices.is_trial and called:
            node.origin = called[0]
    return mod


def _traced(function: Any, knobs: Knobs) -> Any:
    if TRACE not in knobs.wanted:
        return function
    schedule = s_tir.Schedule(function)
    try:
        s_tir.schedule.Trace.apply_json_to_schedule(knobs.wanted[TRACE], schedule)
    except Exception:  # the type depends on the step that fails
        return function
    knobs.taken[TRACE] = knobs.wanted[TRACE]
    return schedule.mod["main"]
