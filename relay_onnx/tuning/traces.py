"""Schedules from MetaSchedule, for the kernels that have no template of ours."""

import json
from typing import Any

import tvm
from tvm.s_tir import meta_schedule

from relay_onnx.runtime.threads import thread_count


def sample_traces(function: Any, target: dict[str, Any], threads: int | None, count: int) -> list[Any]:
    """Up to so many ways to schedule a PrimFunc, as JSON. They are the same each time, so that tuning can resume."""
    space = meta_schedule.space_generator.PostOrderApply(sch_rules="llvm", postprocs="llvm", mutator_probs="llvm")
    strategy = meta_schedule.search_strategy.ReplayTrace()
    with_cores = tvm.target.Target(target | {"num-cores": threads or thread_count(None)})
    workers = 1
    seed = 1
    # TuneContext's own constructor first parses the tensor intrinsics of every GPU, which takes a minute.
    context = meta_schedule._ffi_api.TuneContext(
        tvm.IRModule({"main": function}), with_cores, space, strategy, "main", workers, seed, lambda *_: None
    )
    try:
        meta_schedule._ffi_api.TuneContextInitialize(context)
        context.pre_tuning(count, count, context.generate_design_space())
        candidates = context.generate_measure_candidates() or []
    except (RuntimeError, ValueError):  # it has no rules for open sizes, or for opaque loops
        return []
    traces = (json.dumps(item.sch.trace.as_json(), default=lambda number: number.value) for item in candidates)
    return list(map(json.loads, dict.fromkeys(traces)))
