"""Networks as NumPy archives of numeric arrays and one JSON string, so loading runs no code."""

import json
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from advdet.errors import UserError, wrap_parse_errors
from advdet.nn.graph import LayerGraph
from advdet.nn.graph_model import GraphModel
from advdet.utils.file_io import write_atomically

FORMAT_VERSION = 1


def save_arrays(path: Path, arrays: Mapping[str, np.ndarray], **description: Any) -> None:
    """Atomically write `arrays` and a JSON `description` to a .npz file."""
    text = json.dumps({"format": FORMAT_VERSION, **description})
    with write_atomically(path) as temporary_path:
        np.savez(temporary_path, description=np.frombuffer(text.encode(), np.uint8), **arrays)  # type: ignore[arg-type]


@contextmanager
def _open_archive(path: Path) -> Iterator[tuple[Mapping[str, np.ndarray], dict[str, Any]]]:
    with (
        wrap_parse_errors(path, "a complete advdet archive", zipfile.BadZipFile, zlib.error),
        path.open("rb") as file,
        np.load(file, allow_pickle=False) as archive,
    ):
        description = json.loads(archive["description"].tobytes())
        if description["format"] > FORMAT_VERSION:
            raise UserError(
                f"{path} has format {description['format']}; upgrade advdet to read it."
            )
        yield archive, description


def read_description(path: Path) -> dict[str, Any]:
    """Read only the description of an archive from `save_arrays`."""
    with _open_archive(path) as (_, description):
        return description


def load_arrays(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Read the arrays and the description of an archive from `save_arrays`.

    Raises:
        UserError: The file is missing, corrupt, or of a newer format.
    """
    with _open_archive(path) as (archive, description):
        return {name: archive[name] for name in archive if name != "description"}, description


def _get_named_variables(network: GraphModel) -> dict[str, Any]:
    return {
        f"{block.name}.{variable.name}": variable
        for block in network.blocks
        for variable in block.weights
    }


def get_weight_arrays(network: GraphModel) -> dict[str, np.ndarray]:
    """Return the weights by their stored names, such as `conv_3.kernel`."""
    return {name: variable.numpy() for name, variable in _get_named_variables(network).items()}


def save_network(path: Path, network: GraphModel, **description: Any) -> None:
    """Write a network's graph and weights, with additional JSON fields in `description`."""
    save_arrays(path, get_weight_arrays(network), graph=network.graph.to_json(), **description)


def load_network(path: Path) -> tuple[GraphModel, dict[str, Any]]:
    """Read the network and the description that `save_network` wrote."""
    arrays, description = load_arrays(path)
    return restore_network(path, arrays, description), description


def restore_network(
    path: Path, arrays: dict[str, np.ndarray], description: dict[str, Any]
) -> GraphModel:
    """Build a network from the results of `load_arrays`.

    Raises:
        UserError: The arrays do not match the graph. The message names `path`.
    """
    with wrap_parse_errors(path, "an advdet network"):
        graph = LayerGraph.from_json(description["graph"])
        for index in graph.convs:  # before allocating the shapes in the description
            if arrays[f"conv_{index}.kernel"].shape != graph.get_kernel_shape(index):
                raise ValueError(
                    f"conv_{index}.kernel must have shape {graph.get_kernel_shape(index)}"
                )
        network = GraphModel(graph)
        for name, variable in _get_named_variables(network).items():
            variable.assign(arrays[name])
    return network
