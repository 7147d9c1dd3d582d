"""A hash of a TensorFlow graph's structure that is identical across processes."""

import hashlib
from collections.abc import Callable
from functools import cache
from typing import Any

import tensorflow as tf

# Attributes that identify objects of one process or configure its runtime. So do all those whose
# names start with an underscore, such as `_gradient_op_type`.
_PROCESS_ATTRIBUTES = frozenset(
    {"token", "shared_name", "debug_name", "config", "config_proto", "executor_type"}
)


def list_graph_nodes(graph_def: tf.compat.v1.GraphDef) -> list[tf.compat.v1.NodeDef]:
    """List the nodes of a graph, and of its nested functions and control flow."""
    functions = graph_def.library.function
    return [*graph_def.node, *(node for function in functions for node in function.node_def)]


def compute_graph_digest(concrete_function: tf.types.experimental.ConcreteFunction) -> str:
    """Return the hex SHA-256 of the op types, attributes and edges, at every depth.

    Node and function names contain counters, so a node is identified by its index and a function
    by its digest. The values of variables and captured tensors are not covered.
    """
    library = concrete_function.graph.as_graph_def().library
    functions = {function.signature.name: function for function in library.function}

    @cache
    def hash_callee(name: str) -> str:
        return _hash_function(functions[name], hash_callee) if name in functions else name

    return _hash_function(concrete_function.function_def, hash_callee)


def _hash_function(function_def: Any, hash_callee: Callable[[str], str]) -> str:
    signature, nodes = function_def.signature, function_def.node_def
    indices = {item.name: index for index, item in enumerate([*signature.input_arg, *nodes])}

    def encode_edge(reference: str) -> tuple[int, str]:
        name, _, output = reference.removeprefix("^").partition(":")
        return indices[name], output

    digest = hashlib.sha256()
    for node in nodes:
        inputs = [encode_edge(edge) for edge in node.input if not edge.startswith("^")]
        control_inputs = sorted(encode_edge(edge) for edge in node.input if edge.startswith("^"))
        attributes = [
            (name, _hash_attribute(node.attr[name], hash_callee))
            for name in sorted(node.attr)
            if not name.startswith("_") and name not in _PROCESS_ATTRIBUTES
        ]
        digest.update(repr((node.op, inputs, control_inputs, attributes)).encode())
    outputs = [encode_edge(function_def.ret[output.name]) for output in signature.output_arg]
    digest.update(repr(outputs).encode())
    return digest.hexdigest()


def _hash_attribute(value: tf.compat.v1.AttrValue, hash_callee: Callable[[str], str]) -> str:
    if callees := [value.func] if value.HasField("func") else value.list.func:
        return ",".join(hash_callee(callee.name) for callee in callees)
    return hashlib.sha256(value.SerializeToString(deterministic=True)).hexdigest()
