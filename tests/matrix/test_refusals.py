import onnx
import pytest

import relay_onnx
from relay_onnx.testing.contexts import TARGETS, target_names
from tests.matrix.catalogue import catalogue
from tests.matrix.plugin import noting_errors


@pytest.mark.parametrize("operator", [name for name, way in catalogue().items() if way is None])
def test_an_operator_that_cannot_be_imported_is_refused_by_name(operator):
    domain, _, name = operator.rpartition(".")
    node = onnx.helper.make_node(name, [], ["y"], domain=domain)
    graph = onnx.helper.make_graph([node], "g", [], [onnx.ValueInfoProto(name="y")])
    opset = onnx.helper.make_opsetid(domain, onnx.defs.get_schema(name, domain).since_version)
    model = onnx.helper.make_model(graph, opset_imports=[opset])
    for target in target_names():
        with pytest.raises(relay_onnx.UnsupportedError, match=operator), noting_errors(model, target):
            relay_onnx.compile(model, TARGETS[target])
