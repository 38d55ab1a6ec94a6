"""Compiling a Relay module with TVM's own pipeline: with the graph executor if it is static, otherwise with the VM."""

from collections.abc import Mapping, Sequence
from typing import Any

import tvm
from tvm import autotvm, relay

from relay_onnx.backends.choices import Choice
from relay_onnx.codegen.artifact import TvmArtifact
from relay_onnx.codegen.toolchain import find_compiler
from relay_onnx.dialects.modules import checked_params
from relay_onnx.dialects.relay import session
from relay_onnx.dialects.relay.configs import configured
from relay_onnx.dialects.relay.expressions import Expr, constant
from relay_onnx.dialects.relay.legalize import legalize
from relay_onnx.dialects.relay.module import check_parameters, reported_checks, typed
from relay_onnx.dialects.relay.shape_functions import register_shape_functions
from relay_onnx.errors import ToolchainError, UnsupportedError
from relay_onnx.runtime import Model
from relay_onnx.runtime.format1.relay import input_name
from relay_onnx.runtime.platforms import Platform, host_platform
from relay_onnx.signature import Signature
from relay_onnx.targets import parse_target, target_options

register_shape_functions()

KERNELS = f"relay-{tvm.__version__}"

_DISABLED_PASSES = [
    # These regroup float arithmetic and drop casts that round. The core graph has had their safe rewrites.
    "SimplifyExpr",
    "SimplifyExprPostAlterOp",
    "BackwardFoldScaleAxis",
    "ForwardFoldScaleAxis",
    # This would lift an operation out of the branch that makes it safe.
    "EliminateCommonSubexpr",
    # This only labels kernels for TVM's profiler, and takes a twentieth of a build.
    "LabelOps",
]


def can_build(target: Any) -> bool:
    return bool(tvm.get_global_func(f"target.build.{target.kind.name}", allow_missing=True))


def is_set_up_for_tvm(mod: Any, target: Any) -> bool:
    """Whether there are partitions, libraries or tuning logs that only Relay's build uses, or no linker for ours."""
    if any("Compiler" in (function.attrs or ()) for function in mod.functions.values()) or target.libs:
        return True
    if not isinstance(autotvm.DispatchContext.current, autotvm.FallbackContext):
        return True
    options = target_options(target)
    try:
        find_compiler(options)
    except ToolchainError:  # TVM's code can run here unlinked, but that for another system needs a linker too
        return can_build(target) and Platform.of(options) == host_platform()
    return False


def build(mod: Any, target: Any, params: dict[str, Any], tuned: Mapping[str, Choice]) -> Model:
    return Model(compile_module(mod, target, params, tuned))


def listing(mod: Any, target: Any, tuned: Mapping[str, Choice], stage: str) -> str:
    """The kernels as "tir", the CPU's code as "asm", or the GPU's as "cuda"."""
    lowered = []

    @tvm.instrument.pass_instrument
    class Watcher:
        def run_before_pass(self, module: Any, info: Any) -> None:
            if info.name == "tir.MakePackedAPI":
                lowered.append(module)

    module = compile_module(mod, target, {}, tuned, [Watcher()]).module
    if stage == "tir":
        return "".join(map(str, lowered[-1:]))  # the earlier ones only fold constants
    kind, language = ("llvm", "s") if stage == "asm" else ("cuda", "cu")
    return "\n".join(
        part.get_source(language) for part in module._collect_from_import_tree(lambda m: m.type_key == kind)
    )


def compile_module(
    mod: Any, target: Any, params: dict[str, Any], tuned: Mapping[str, Choice], instruments: Sequence[Any] = ()
) -> TvmArtifact:
    check_parameters(mod)
    weights = checked_params(mod, params)
    signature = Signature.of(mod)
    mod = typed(mod)
    messages = reported_checks(mod)
    target = parse_target(target)
    if not can_build(target):
        raise ToolchainError(f"the installed TVM was built without a code generator for {target.kind.name}")
    config = dict(tvm.transform.PassContext.current().config)

    def work() -> tuple[Any, str]:
        return compile_runnable(_runnable(mod, signature, weights, bool(messages)), target, tuned, config, instruments)

    module, executor = session.on_deep_stack(work)
    details = {"executor": executor, "checks": messages}
    return TvmArtifact("relay", module, signature, target_options(target), details=details)


def _runnable(mod: Any, signature: Signature, params: dict[str, Any], has_status: bool) -> Any:
    """A copy whose main has the weights bound, gives the status too, and names its inputs by position.

    The graph executor finds inputs by name, and calls its own constants p0, p1 and so on.
    """
    main = mod["main"]
    count = len(signature.input_tensors)
    inputs = [relay.Var(input_name(position), old.type_annotation) for position, old in enumerate(main.params[:count])]
    weights = [constant(params[old.name_hint], params[old.name_hint].dtype) for old in main.params[count:]]
    body = main.body.tuple_value if has_status else main.body
    if has_status and isinstance(body, relay.Tuple) and isinstance(body.fields[0], relay.Tuple):
        body = relay.Tuple([*body.fields[0].fields, body.fields[1]])
    body = relay.bind(body, dict(zip(main.params, [*inputs, *weights], strict=True)))
    copy = tvm.IRModule(dict(mod.functions.items()), dict(mod.type_definitions.items()), mod.attrs)
    copy["main"] = relay.Function(inputs, body, attrs=main.attrs)
    return relay.transform.InferType()(copy)


def _needs_vm(mod: Any) -> bool:
    reasons = []

    def visit(expr: Expr) -> None:
        if isinstance(expr, relay.GlobalVar):
            reasons.append("Compiler" not in (mod[expr].attrs or ()))
        elif isinstance(expr, relay.Call | relay.Var):
            reasons.append(relay.ty.is_dynamic(expr.checked_type))
        else:
            reasons.append(isinstance(expr, relay.If))

    relay.analysis.post_order_visit(mod["main"], visit)
    return any(reasons)


def _may_nest_branches(function: Expr) -> bool:
    """Whether one `if` could lie in another that more code follows. Those that end the function do no harm."""
    found: list[bool] = []
    relay.analysis.post_order_visit(function, lambda expr: found.append(isinstance(expr, relay.If)))
    count = sum(found)
    tail = function.body
    while isinstance(tail, relay.If | relay.TupleGetItem):
        count -= isinstance(tail, relay.If)
        tail = tail.true_branch if isinstance(tail, relay.If) else tail.tuple_value
    return count > 1


def compile_runnable(
    mod: Any, target: Any, tuned: Mapping[str, Choice], config: dict[str, Any], instruments: Sequence[Any] = ()
) -> tuple[Any, str]:
    """The runtime module, and which executor it is for."""
    executor = "vm" if _needs_vm(mod) else "graph"
    disabled = list(_DISABLED_PASSES)
    if executor == "vm" and any(_may_nest_branches(f) for f in mod.functions.values() if isinstance(f, relay.Function)):
        disabled.append("ManifestLifetimes")  # it frees tensors there that are still needed, and the VM then crashes
    with target:
        mod = legalize(mod)

    # LLVM finds common subexpressions itself, in far less time than TVM's pass takes.
    options = {"tir.disable_cse_tir": True, **config}

    def attempt() -> Any:
        passes = tvm.transform.PassContext(opt_level=3, disabled_pass=disabled, instruments=instruments, config=options)
        try:
            with configured(tuned.values(), target), session.compiling(), passes:
                return relay.vm.compile(mod, target).mod if executor == "vm" else relay.build(mod, target).module
        except tvm.TVMError as error:
            if "dbg_declare" in str(error) and not options.get("tir.disable_vectorize"):
                # TVM 0.19 describes vector variables to the debugger in a way that LLVM 19 and later reject.
                options["tir.disable_vectorize"] = True
            elif "GetStoreRule" in str(error) and "AlterOpLayout" not in disabled:
                # It cannot carry a blocked layout through an operator that drops the channels.
                disabled.append("AlterOpLayout")
            else:
                raise
        return attempt()

    try:
        return attempt(), executor
    except Exception as error:  # TVM's schedules are Python, and raise whatever they like
        reason = str(error).strip().splitlines()[-1:]
        raise UnsupportedError(f"TVM's Relay cannot compile this model: {''.join(reason)}") from error
