"""The operators that have a row in the matrix, and how each is imported."""

import onnx.defs

from relay_onnx.importer.registry import qualified, registered_operators


def catalogue():
    """Each operator that onnx defines or that has a converter, mapped to "converter", "function body" or None."""
    ways = {}
    for schema in onnx.defs.get_all_schemas():
        has_body = schema.has_function or schema.has_context_dependent_function
        ways[schema.domain, schema.name] = "function body" if has_body else None
    ways |= dict.fromkeys(registered_operators(), "converter")
    return {qualified(*key): ways[key] for key in sorted(ways)}
