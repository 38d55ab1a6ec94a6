"""InferenceSession."""

import operator
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from relay_onnx.errors import Error, InputError
from relay_onnx.ort import errors, feeds
from relay_onnx.ort.binding import IOBinding, run_bound
from relay_onnx.ort.declarations import ModelMetadata, NodeArg, completed
from relay_onnx.ort.libraries import Libraries
from relay_onnx.ort.options import RunOptions, SessionOptions
from relay_onnx.ort.providers import CUDA, Providers, choose_providers
from relay_onnx.ort.values import OrtValue
from relay_onnx.runtime import publishing
from relay_onnx.runtime.model import signature_of


class InferenceSession:
    """A model, compiled or loaded from the cache. Threads may share it.

    The attributes with one underscore are those of onnxruntime's that programs are known to read.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        **_optimizer_options: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"a model is a path or bytes, not {type(path_or_bytes).__name__}")
        if not isinstance(sess_options, SessionOptions | None):
            raise TypeError(f"sess_options must be SessionOptions of relay_onnx.ort, not {type(sess_options)}")
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fsdecode(path_or_bytes)
        self._sess_options = sess_options or SessionOptions()
        self.__start(choose_providers(providers, provider_options))

    def __start(self, providers: dict[str, dict[str, str]]) -> None:
        options = self._sess_options
        if options.enable_profiling:
            raise errors.lacking("enable_profiling", "`relay-onnx bench --profile` times each kernel")
        threads = max(operator.index(options.intra_op_num_threads), 0) or None
        target = "cuda" if next(iter(providers)) == CUDA else "llvm"
        try:
            libraries = Libraries(self._model_path or self._model_bytes or b"", options, target, threads)
            if options.optimized_model_filepath:
                self.__save(libraries, Path(options.optimized_model_filepath))
        except Error as error:
            raise errors.translated(error) from None
        declarations = libraries.declarations
        outputs = declarations.outputs
        if libraries.general and not signature_of(libraries.general).squeezed:
            names = {dim for port in declarations.inputs for dim in port.dims or ()}
            outputs = [completed(*pair, names) for pair in zip(outputs, libraries.general.outputs, strict=True)]
        self.__libraries = libraries
        self._provider_options = providers
        self._model_meta = declarations.metadata
        self._inputs_meta = list(map(NodeArg, declarations.inputs))
        self._overridable_initializers = list(map(NodeArg, declarations.overridable))
        self._outputs_meta = list(map(NodeArg, outputs))
        self.__input_count = len(declarations.inputs)
        self.__general = libraries.general
        self.__places = {port.name: place for place, port in enumerate(outputs)}

    def __save(self, libraries: Libraries, path: Path) -> None:
        """Programs load this file in later starts. No ONNX model is optimised here, so it is the one that was given."""
        from relay_onnx.ort import reading

        usual_format = "ORT" if path.suffix.lower() == ".ort" else "ONNX"
        if self._sess_options._config.get("session.save_model_format", usual_format) != "ONNX":
            raise errors.lacking("optimized_model_filepath in the .ort format")
        if libraries.declarations.data_files:
            raise errors.lacking("optimized_model_filepath for a model with external data")
        with publishing.writing(path):
            publishing.replace(path, [reading.load(libraries.source).proto.SerializeToString()])

    def run(
        self, output_names: Iterable[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """The named outputs, or all of them for None or an empty list."""
        places = self.__places_of(output_names) if output_names else None
        if run_options is not None:
            _check_not_terminated(run_options)
        try:
            results = self.__results(input_feed)
        except Error as error:
            raise errors.translated(error) from None
        if run_options is not None:
            _check_not_terminated(run_options)
        return results if places is None else [results[place] for place in places]

    def __results(self, given: Mapping[str, Any]) -> list[Any]:
        """Most feeds suit the general library as they are, and it checks them faster than they could be prepared."""
        if self.__general is not None and len(given) == self.__input_count:
            try:
                return self.__general.run(given)
            except InputError:
                pass
        libraries = self.__libraries
        return libraries.run(*feeds.prepared(given, libraries.declarations))

    def __places_of(self, names: Iterable[str]) -> list[int]:
        if isinstance(names, str):
            raise TypeError(f"pass the outputs' names as a list: [{names!r}]")
        try:
            return [self.__places[name] for name in names]
        except KeyError as error:
            raise errors.InvalidArgument(
                f"there is no output named {error}; the model's outputs are {list(self.__places)}"
            ) from None

    def run_with_ort_values(
        self,
        output_names: Iterable[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, InferenceSession.run(self, output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Another thread runs the model, and calls back with the outputs, `user_data` and any error's message."""

        def work(feed: Mapping[str, Any]) -> None:
            try:
                results = InferenceSession.run(self, output_names, feed, run_options)
            except Exception as error:  # the caller would wait for ever
                callback([], user_data, str(error))
            else:
                callback(results, user_data, "")

        threading.Thread(target=work, args=[dict(input_feed)]).start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        run_bound(self, iobinding, run_options)

    def get_inputs(self) -> list[NodeArg]:
        return self._inputs_meta

    def get_outputs(self) -> list[NodeArg]:
        return self._outputs_meta

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._overridable_initializers

    def get_modelmeta(self) -> ModelMetadata:
        return self._model_meta

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return list(self._provider_options)

    _providers = property(get_providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._provider_options

    def set_providers(
        self, providers: Providers | None = None, provider_options: Sequence[dict[Any, Any]] | None = None
    ) -> None:
        chosen = choose_providers(providers, provider_options)
        if next(iter(chosen)) == next(iter(self._provider_options)):
            self._provider_options = chosen
        else:
            self.__start(chosen)

    def disable_fallback(self) -> None:
        """A session never changes its provider by itself."""

    enable_fallback = disable_fallback

    def end_profiling(self) -> str:
        """No file, as for any session that does not profile."""
        return ""


def _check_not_terminated(options: RunOptions) -> None:
    if options.terminate:
        raise errors.Fail("the run was stopped, since its RunOptions have terminate set")
