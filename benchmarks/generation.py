"""Each engine as a function that reads a prompt and then decodes greedily. It takes `prompt` and `steps`.

It gives the seconds that the prompt took, those of each later step, and the tokens.
"""

import json
import os
import time
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from benchmarks.engines import OURS, Job, Run, onnxruntime_session

Step: TypeAlias = Callable[[Any], Any]
"""From some more tokens to their logits, as [tokens, vocabulary]."""


def _stepping(names: list[str], run: Callable[[dict[str, Any]], Any]) -> Step:
    seen = 0

    def step(tokens: Any) -> Any:
        nonlocal seen
        positions = np.arange(seen, seen + len(tokens))
        seen += len(tokens)
        feeds = {"input_ids": np.array([tokens], np.int64), "attention_mask": np.ones((1, seen), np.int64)}
        return run(feeds | {"position_ids": positions[None]} if "position_ids" in names else feeds)[0]

    return step


def our_steps(model: Any) -> Step:
    state = model.new_state()
    return _stepping([port.name for port in model.inputs], lambda feeds: model.run(feeds, state)[0])


def onnxruntime_steps(session: Any, job: Job) -> Step:
    decoder = json.loads(job.model.with_name("genai_config.json").read_text())["model"]["decoder"]
    names = [port.name for port in session.get_inputs()]
    empty = np.zeros((1, decoder["num_key_value_heads"], 0, decoder["head_size"]), np.float32)
    caches = {name: empty for name in names if name.startswith("past")}
    outputs = ["logits", *(name.replace("past_key_values", "present") for name in caches)]

    def run(feeds: dict[str, Any]) -> Any:
        logits, *presents = session.run(outputs, feeds | caches)
        caches.update(zip(caches, presents, strict=True))
        return logits

    return _stepping(names, run)


def _timed(steps: int, first: Callable[[], int], following: Callable[[int], int]) -> list[Any]:
    times = [time.perf_counter()]
    tokens = [first()]
    times.append(time.perf_counter())
    for _ in range(steps):
        tokens.append(following(tokens[-1]))
        times.append(time.perf_counter())
    seconds = np.diff(times).tolist()
    return [seconds[0], seconds[1:], tokens]


def _greedy(start: Callable[[], Step]) -> Run:
    def run(request: dict[str, Any]) -> list[Any]:
        step = start()

        def best(tokens: Any) -> int:
            return int(step(tokens)[-1].argmax())

        return _timed(request["steps"], lambda: best(request["prompt"]), lambda token: best([token]))

    return run


def ours(job: Job) -> Run:
    import relay_onnx

    model = relay_onnx.load(job.library, threads=job.threads)
    return _greedy(lambda: our_steps(model))


def onnxruntime(job: Job) -> Run:
    session = onnxruntime_session(job)
    return _greedy(lambda: onnxruntime_steps(session, job))


def genai(job: Job) -> Run:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime_genai

    onnxruntime_genai.disable_telemetry_events()
    config = onnxruntime_genai.Config(str(job.model.parent))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": job.threads}}}}))
    model = onnxruntime_genai.Model(config)

    def run(request: dict[str, Any]) -> list[Any]:
        length = len(request["prompt"]) + request["steps"] + 1
        params = onnxruntime_genai.GeneratorParams(model)
        params.set_search_options(min_length=length, max_length=length)  # its cache is then no larger than it must be
        generator = onnxruntime_genai.Generator(model, params)

        def following(_token: int) -> int:
            generator.generate_next_token()
            return int(generator.get_next_tokens()[0])

        def first() -> int:
            generator.append_tokens(np.array(request["prompt"], np.int32))
            return following(0)

        return _timed(request["steps"], first, following)

    return run


GENERATORS = {OURS: ours, "onnxruntime-genai": genai, "onnxruntime": onnxruntime}
