"""From a failing case to the smallest one that fails alike."""

import copy

import onnx

from tests.fuzz.case import Case, declaration, model_of, subgraphs, walk
from tests.fuzz.stepwise import Rejected, Stepper, released


def reduce(case, fails_alike, most_trials):
    """Takes each simplification after which the case still fails, until none is left. An invalid graph never fails."""
    tried = {_identity(case)}
    while True:
        before = case
        for simplifications in _SIMPLIFICATIONS:
            while simpler := _first_failing(simplifications(case), fails_alike, tried, most_trials):
                case = simpler
        if case is before:
            return case


def _first_failing(candidates, fails_alike, tried, most_trials):
    for candidate in map(_pruned, candidates):
        if len(tried) <= most_trials and _identity(candidate) not in tried:
            tried.add(_identity(candidate))
            if fails_alike(candidate):
                return candidate
    return None


def _identity(case):
    return hash((case.model.SerializeToString(), *(x.tobytes() for feeds in case.datasets for x in feeds.values())))


def _values(case):
    """Each value's examples, by its name. One whose rank differs between runs can be neither input nor output."""
    try:
        scopes = [Stepper().values(case.model.graph, feeds) for feeds in case.datasets]
    except Rejected:
        return {}
    examples = {name: [released(scope[name]) for scope in scopes] for name in scopes[0]}
    return {name: arrays for name, arrays in examples.items() if len({x.ndim for x in arrays}) == 1}


def _graph_copy(case):
    return copy.deepcopy(case.model.graph)


def _replace(field, items):
    items = copy.deepcopy(list(items))
    del field[:]
    field.extend(items)


def _one_output(case):
    """Each value as the only output, the earliest first."""
    values = _values(case)
    for name in (name for node in case.model.graph.node for name in node.output if name in values):
        graph = _graph_copy(case)
        _replace(graph.output, [declaration(name, values[name][0].dtype, [None] * values[name][0].ndim)])
        yield Case(model_of(graph), case.datasets)


def _fewer_outputs(case):
    for position in range(len(case.model.graph.output) if len(case.model.graph.output) > 1 else 0):
        graph = _graph_copy(case)
        del graph.output[position]
        yield Case(model_of(graph), case.datasets)


def _declared(name, examples):
    dims = zip(*(x.shape for x in examples), strict=True)
    return declaration(name, examples[0].dtype, [sizes[0] if len(set(sizes)) == 1 else None for sizes in dims])


def _node_as_input(case):
    """What a node gave is fed instead, the latest first."""
    values = _values(case)
    outputs = {port.name for port in case.model.graph.output}
    for position, node in reversed(list(enumerate(case.model.graph.node))):
        if outputs.isdisjoint(node.output) and all(name in values for name in node.output):
            graph = _graph_copy(case)
            del graph.node[position]
            graph.input.extend(_declared(name, values[name]) for name in node.output)
            recorded = ({name: values[name][run] for name in node.output} for run in range(len(case.datasets)))
            yield Case(model_of(graph), [feeds | more for feeds, more in zip(case.datasets, recorded, strict=True)])


def _graphs(graph):
    return [graph, *(inner for node in walk(graph.node) for inner in subgraphs(node))]


def _rewritten(case, replacements):
    """`replacements` gives lists of nodes that might stand in for a node, at any depth."""
    for number, original in enumerate(_graphs(case.model.graph)):
        for position, node in enumerate(original.node):
            for nodes in replacements(node):
                graph = _graph_copy(case)
                _replace(
                    _graphs(graph)[number].node, [*original.node[:position], *nodes, *original.node[position + 1 :]]
                )
                yield Case(model_of(graph), case.datasets)


def _copies(sources, targets):
    return [onnx.helper.make_node("Identity", [a], [b]) for a, b in zip(sources, targets, strict=True)]


def _node_bypassed(case):
    def operands(node):
        if len(node.output) == 1 and node.op_type != "Identity":
            yield from (_copies([name], node.output) for name in node.input[:3] if name and name not in weights)

    weights = {weight.name for graph in _graphs(case.model.graph) for weight in graph.initializer}
    return _rewritten(case, operands)


def _branch_inlined(case):
    def branches(node):
        for branch in subgraphs(node) if node.op_type == "If" else ():
            weights = [onnx.helper.make_node("Constant", [], [w.name], value=w) for w in branch.initializer]
            yield [*weights, *branch.node, *_copies([port.name for port in branch.output], node.output)]

    return _rewritten(case, branches)


def _one_run(case):
    return (Case(case.model, [feeds]) for feeds in case.datasets if len(case.datasets) > 1)


def _sizes_fixed(case):
    graph = _graph_copy(case)
    ports = [_declared(port.name, [feeds[port.name] for feeds in case.datasets]) for port in graph.input]
    _replace(graph.input, ports)
    yield Case(model_of(graph), case.datasets)


_SIMPLIFICATIONS = (
    _one_output,
    _fewer_outputs,
    _node_as_input,
    _branch_inlined,
    _node_bypassed,
    _one_run,
    _sizes_fixed,
)


def _pruned(case):
    graph = _graph_copy(case)
    live = _prune(graph)
    _replace(graph.input, [port for port in graph.input if port.name in live])
    return Case(model_of(graph), [{name: x for name, x in feeds.items() if name in live} for feeds in case.datasets])


def _prune(graph):
    """Removes what no output needs, and gives the names that are still read."""
    _skip_identities(graph)
    live = {port.name for port in graph.output}
    for position, node in reversed(list(enumerate(graph.node))):
        if live.isdisjoint(node.output):
            del graph.node[position]
        else:
            live.update(node.input, *map(_prune, subgraphs(node)))
    _replace(graph.initializer, [weight for weight in graph.initializer if weight.name in live])
    return live


def _skip_identities(graph):
    for identity in (node for node in graph.node if node.op_type == "Identity"):
        for reader in walk(graph.node):
            _replace(reader.input, [identity.input[0] if name in identity.output else name for name in reader.input])
