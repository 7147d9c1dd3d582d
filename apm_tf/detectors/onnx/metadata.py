"""The metadata that Ultralytics writes into an ONNX file. Its values are Python literals."""

import ast
from typing import Any, NamedTuple

from advdet.errors import UserError
from advdet.nn.onnx.graph import OnnxGraph

MAX_VALUE_LENGTH = 200_000  # characters; LVIS's 1,203 class names have under 50,000
DEFAULT_STRIDE = 32


class ExportMetadata(NamedTuple):
    """A missing entry has a default, or is `None`."""

    class_names: tuple[str, ...] | None
    image_size: tuple[int, int] | None  # height and width
    stride: int  # of the coarsest feature map
    is_nms_class_agnostic: bool

    @staticmethod
    def from_graph(graph: OnnxGraph) -> ExportMetadata:
        """Parse the metadata, or raise `UserError` if it is malformed or not of a box detector."""
        if (task := graph.metadata.get("task", "detect")) != "detect":
            raise UserError(
                f"{graph.source} has the task {task[:40]!r}, expected 'detect'; decode its outputs "
                "with an OnnxDetector (see docs/onnx.md)."
            )
        match _parse_entry(graph, "names"):
            case None:
                class_names = None
            case dict(names) if names and set(names) == set(range(len(names))):
                class_names = tuple(str(names[index]) for index in range(len(names)))
            case list(names) if names:
                class_names = tuple(map(str, names))
            case _:
                raise _build_entry_error(graph, "names", "class names by index, from 0")
        match _parse_entry(graph, "imgsz"):
            case None:
                image_size = None
            case [int(height), int(width)]:
                image_size = height, width
            case _:
                raise _build_entry_error(graph, "imgsz", "[height, width]")
        stride = _parse_entry(graph, "stride") or DEFAULT_STRIDE
        if not isinstance(stride, int) or stride < 1:
            raise _build_entry_error(graph, "stride", "a positive integer")
        arguments = _parse_entry(graph, "args")
        is_agnostic = isinstance(arguments, dict) and bool(arguments.get("agnostic_nms"))
        return ExportMetadata(class_names, image_size, stride, is_agnostic)


def _parse_entry(graph: OnnxGraph, key: str) -> Any:
    """Parse a literal. Names, calls and operators are errors, so nothing is executed."""
    if len(text := graph.metadata.get(key, "None")) > MAX_VALUE_LENGTH:
        raise _build_entry_error(graph, key, f"at most {MAX_VALUE_LENGTH:,} characters")
    try:
        return ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError) as error:
        raise _build_entry_error(graph, key, "a Python literal") from error


def _build_entry_error(graph: OnnxGraph, key: str, expected: str) -> UserError:
    return UserError(
        f"{graph.source} has the metadata {key}={graph.metadata[key][:40]!r}, expected "
        f"{expected}; export the model again."
    )
