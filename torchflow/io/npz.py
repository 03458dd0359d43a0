"""NumPy archives from `write` or from `scipy.sparse.save_npz`. Nothing is pickled."""

import io
import json
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import IO, Any

import numpy as np
import torch

from torchflow.errors import InputError
from torchflow.graph import FlowProblem, Graph
from torchflow.graph.converters import convert_matrix_to_arcs
from torchflow.graph.edge_list import EdgeList
from torchflow.graph.tensors import CPU, as_nodes, as_tensor, as_weight
from torchflow.io.limits import check_archive_nodes, check_content_size
from torchflow.io.parsed_graph import ParsedGraph, check_node_weight
from torchflow.io.size_header import is_plausible_node_count

VERSION = 1
MAGIC = b"PK\3\4"


def parse_graph(data: bytes) -> ParsedGraph:
    if not data.startswith(MAGIC):
        raise InputError("this is not an .npz archive")
    try:
        with np.load(io.BytesIO(data), allow_pickle=False) as archive:
            size = sum(member.file_size for member in archive.zip.infolist())
            check_content_size(size, len(data))
            for name in {"shape", "num_nodes"} & set(archive):
                check_archive_nodes(int(archive[name].max()), size)
            return _read_scipy(data) if "format" in archive else _read_torchflow(archive)
    except (InputError, MemoryError):
        raise
    except KeyError as error:
        raise InputError(f"the archive is incomplete ({error.args[0]})") from None
    except Exception as error:  # zipfile, NumPy, SciPy and json each fail in many ways
        raise InputError(f"the archive is corrupt or truncated ({error})") from None


def _read_scipy(data: bytes) -> ParsedGraph:
    from scipy.sparse import load_npz

    matrix = load_npz(io.BytesIO(data))
    if hasattr(matrix, "check_format"):
        matrix.check_format(full_check=True)
    return ParsedGraph(convert_matrix_to_arcs(matrix), kind="matrix")


def _read_torchflow(archive: Any) -> ParsedGraph:
    if "torchflow_version" not in archive:
        raise InputError("this archive is not from torchflow.write or scipy.sparse.save_npz")
    if (version := int(archive["torchflow_version"])) != VERSION:
        raise InputError(f"the archive has version {version}, not {VERSION}; upgrade torchflow")
    n = int(archive["num_nodes"])
    edges = EdgeList.from_arrays(archive["edges"], archive.get("weight"), n)
    edges = replace(edges, labels=_decode_labels(archive["labels"]))
    if "batch" in archive:
        batch = as_nodes(archive["batch"], "batch", CPU)
        edges = replace(edges, batch=batch, num_graphs=int(archive["num_graphs"]))
        _check_batch(edges, batch)
    for name in {"grid", "zones"} & set(archive):
        edges = edges.with_fields(**{name: as_tensor(archive[name], name, CPU) != 0})
    sizes = {n, len(edges.labels), n if edges.grid is None else int(edges.grid.sum())}
    if len(sizes) > 1 or (edges.zones is not None and edges.zones.shape != (n,)):
        raise InputError(f"the archive declares {n} nodes, but its array sizes differ")
    node_weight = terminals = reverse = None
    if "node_weight" in archive:
        node_weight = check_node_weight(archive["node_weight"], n)
    if "source" in archive:
        terminals = _read_terminals(archive, "source", n), _read_terminals(archive, "sink", n)
    if "reverse_capacity" in archive:
        reverse = as_weight(archive["reverse_capacity"], "reverse_capacity", CPU, edges.num_edges)
    return ParsedGraph(
        edges, None, "edges", terminals=terminals, reverse=reverse, node_weight=node_weight
    )


def _check_batch(edges: EdgeList, batch: torch.Tensor) -> None:
    if not (
        batch.shape == (edges.num_nodes,)
        and is_plausible_node_count(edges.num_graphs, edges.num_nodes)
        and edges.num_graphs > 0
        and ((batch >= 0) & (batch < edges.num_graphs)).all()
        and torch.equal(*batch[edges.edges])
    ):
        raise InputError("the archive's batch does not partition its nodes into graphs")


def _read_terminals(archive: Any, name: str, num_nodes: int) -> set[int]:
    nodes = as_nodes(archive[name], name, CPU).flatten()
    if ((nodes < 0) | (nodes >= num_nodes)).any():
        raise InputError(f"the archive's {name} is not among its {num_nodes} nodes")
    return set(nodes.tolist())


def write_graph(
    content: Graph | FlowProblem, stream: IO[bytes], node_weight: np.ndarray | None
) -> None:
    g = content.graph if isinstance(content, FlowProblem) else content
    arrays: dict[str, Any] = {
        "torchflow_version": VERSION,
        "num_nodes": g.num_nodes,
        "edges": g.edges,
        "weight": g.weight if g.weighted or (g.weight != 1).any() else None,
        "labels": _encode_labels(g.labels),
        "batch": g.batch,
        "num_graphs": g.num_graphs,
        "grid": g.grid,
        "zones": g.zones,
        "node_weight": node_weight,
    }
    if isinstance(content, FlowProblem):
        arrays["reverse_capacity"] = content.reverse_capacity
        for name, nodes in (("source", content.source), ("sink", content.sink)):
            arrays[name] = sorted(nodes) if isinstance(nodes, set) else [nodes]
    buffer = io.BytesIO()  # a zip file seeks, which a compressed stream cannot
    arrays = {name: _convert_to_numpy(value) for name, value in arrays.items() if value is not None}
    check_archive_nodes(g.num_nodes, sum(np.asarray(each).nbytes for each in arrays.values()))
    np.savez(buffer, **arrays)
    stream.write(buffer.getbuffer())


def _convert_to_numpy(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)


def _encode_labels(labels: Sequence[Hashable]) -> np.ndarray:
    """Encode `labels` as the bytes of a JSON list, or of the bounds of their range."""

    def convert_scalar(label: Any) -> Any:
        if isinstance(label, np.integer | np.floating):
            return label.item()
        raise InputError(f"the label {label!r} cannot be stored; use numbers, strings or tuples")

    is_range = isinstance(labels, range) and labels.step == 1 and len(labels) > 0
    content = {"first": labels[0], "count": len(labels)} if is_range else list(labels)
    return np.frombuffer(json.dumps(content, default=convert_scalar).encode(), np.uint8)


def _decode_labels(stored: np.ndarray) -> Sequence[Hashable]:
    def make_hashable(label: Any) -> Hashable:
        return tuple(map(make_hashable, label)) if isinstance(label, list) else label

    content = json.loads(stored.tobytes())
    if isinstance(content, dict):
        return range(content["first"], content["first"] + content["count"])
    labels = [make_hashable(label) for label in content]
    if len(set(labels)) < len(labels):
        raise InputError("the archive gives two nodes the same label")
    return labels
