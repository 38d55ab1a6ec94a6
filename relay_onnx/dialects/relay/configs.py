"""AutoTVM's configurations as the choices of tuning records."""

import json
import warnings
from collections.abc import Iterable
from typing import Any

from tvm import autotvm

from relay_onnx.backends.choices import Choice


def as_choice(task: Any, config: Any) -> Choice:
    choice: Choice = json.loads(json.dumps({"workload": task.workload, "config": config.to_json_dict()}, default=int))
    return choice


def configured(choices: Iterable[Choice], target: Any) -> Any:
    """A context in which Relay builds with the choices. For other operators it asks the context around it.

    Even with no choices it is needed: Relay downloads tuning logs unless some are in force.
    """
    context = autotvm.apply_history_best([])
    for choice in choices:
        try:
            config = autotvm.task.ConfigEntity.from_json_dict(choice["config"])
            context.update(target, _hashable(choice["workload"]), config)
        except (KeyError, RuntimeError, TypeError, ValueError):
            warnings.warn("ignoring a tuning record that holds no configuration of AutoTVM's", stacklevel=2)
    return context


def _hashable(item: Any) -> Any:
    return tuple(map(_hashable, item)) if isinstance(item, list) else item
