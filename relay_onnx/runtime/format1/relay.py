"""Running a Relay library, with the graph executor or the VM."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tvm
from tvm.contrib.graph_executor import GraphModule
from tvm.runtime.vm import VirtualMachine

from relay_onnx.elements import Array
from relay_onnx.errors import InputError, ToolchainError, UnsupportedError
from relay_onnx.runtime.description import Description
from relay_onnx.runtime.format1.messages import StoredMessage, spelled_out
from relay_onnx.runtime.tvm_pool import use_tvm_pool

NO_BROADCAST = "the shapes cannot be broadcast together"
"""What our shape function says. All else that a user can get wrong is found by the checks."""

_Executor = Callable[[Sequence[Array]], list[Array]]


def load_module(path: str) -> Any:
    return tvm.get_global_func("runtime.ModuleLoadFromFile")(path, "so")


def tvm_version() -> str:
    return str(tvm.__version__)


def input_name(position: int) -> str:
    return f"input_{position}"


class RelayEngine:
    """See `model.Engine`. An executor runs one call at a time, so there is one for each of the callers at once."""

    def __init__(self, module: Any, description: Description, threads: int, _weights: Sequence[Array]) -> None:
        self._module = module
        self._description = description
        self._threads = threads
        self._checks: list[StoredMessage] = description.details["checks"]
        self._device = tvm.cuda() if description.target["kind"] == "cuda" else tvm.cpu()
        if not self._device.exist:
            raise ToolchainError("the model was compiled for CUDA, but TVM finds no GPU")
        self._idle = [self._new_executor()]

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        use_tvm_pool(self._threads, tvm.get_global_func)
        try:
            executor = self._idle.pop()
        except IndexError:
            executor = self._new_executor()
        try:
            outputs = executor(inputs)
        except tvm.TVMError as error:  # the executor is left in mid-call, so it is not used again
            if "bad_alloc" in str(error):
                raise InputError("there is not enough memory to run the model on these inputs") from None
            reason = str(error).strip().splitlines()[-1]
            if NO_BROADCAST in reason:
                raise InputError(f"the model failed on these inputs: {reason}") from error
            raise UnsupportedError(f"TVM's own kernels fail on this model: {reason}") from error
        self._idle.append(executor)
        if self._checks and (first_failed := int(outputs.pop())) < len(self._checks):
            raise InputError(spelled_out(self._checks[first_failed], [x.shape for x in inputs]))
        return outputs

    def _new_executor(self) -> _Executor:
        if self._description.details["executor"] == "vm":
            return _virtual_machine(self._module, self._device)
        return _graph_executor(self._module, self._device, len(self._description.signature.input_tensors))


start = RelayEngine


def _graph_executor(module: Any, device: Any, input_count: int) -> _Executor:
    executor = GraphModule(module["default"](device))
    slots = [executor.get_input_index(input_name(position)) for position in range(input_count)]
    buffers = [executor.get_input(slot) if slot >= 0 else None for slot in slots]
    results = [executor.get_output(position) for position in range(executor.get_num_outputs())]

    def run(inputs: Sequence[Array]) -> list[Array]:
        for buffer, array in zip(buffers, inputs, strict=True):
            if buffer is not None:
                buffer.copyfrom(array)
        executor.run()
        return [result.numpy() for result in results]

    return run


def _virtual_machine(module: Any, device: Any) -> _Executor:
    # TVM's pool keeps every size that it has ever allocated, and on a CPU the C library's does as well without that.
    vm = VirtualMachine(module, device, "naive" if device == tvm.cpu() else "pooled")
    return lambda inputs: list(_flattened(vm.invoke("main", *(tvm.nd.array(array, device) for array in inputs))))


def _flattened(result: Any) -> Iterator[Array]:
    if isinstance(result, tvm.nd.NDArray):
        yield result.numpy()
    else:
        for field in result:
            yield from _flattened(field)
