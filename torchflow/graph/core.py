"""The undirected graph on which every algorithm runs."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from numbers import Real
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchflow import kernels
from torchflow.errors import InputError
from torchflow.graph.arcs import SYMMETRIZE_HINT, Symmetrize, merge_opposite_arcs
from torchflow.graph.components import label_components
from torchflow.graph.contraction import contract_regions
from torchflow.graph.converters import convert_networkx_to_edges, convert_pyg_to_arcs
from torchflow.graph.disjoint_union import join_graphs, split_batch
from torchflow.graph.edge_list import EdgeList
from torchflow.graph.grid import Average, CellValues, convert_grid_to_edges
from torchflow.graph.matrices import convert_laplacian_to_edges, convert_matrix_to_edges
from torchflow.graph.pyg_import import import_pyg
from torchflow.graph.sparse_tensors import build_incidence, build_laplacian, build_matrix
from torchflow.graph.tensors import Device, allocate_tensor, as_nodes, as_tensor, infer_device


class Graph(EdgeList):
    """An undirected graph on one device. Build one with a `from_*` constructor.

    A weight is a conductance or a capacity. Parallel edges add, a zero weight connects nothing, and
    a loop carries no flow. [Graphs](graphs.md#arcs) says how arcs become edges.

    Attributes:
        edges: (2, m) int64 node indices. Flow on edge e is positive from `edges[0, e]`.
        weight: (m,) floating or int64. It follows in-place updates of the input tensors.
        num_nodes, num_edges: n, isolated nodes included, and m.
        device: the device of the tensors.
        labels: each node's id in its file or NetworkX graph, or else `range(n)`.
        batch, num_graphs: in a batch of graphs, the (n,) graph index of each node and the number of
            graphs; otherwise None and 1.
        grid: in a graph made from an image, the mask of the cells that are nodes; otherwise None.
        zones: the (n,) mask of the nodes at which `max_flow` and `concurrent_flow` may only start
            or end a flow, or None.

    >>> Graph.from_edges([0, 1], [1, 2], [0.5, 2.0])
    Graph(num_nodes=3, num_edges=2, dtype=float64, device=cpu)
    """

    @classmethod
    def from_edges(
        cls,
        u: Any,
        v: Any,
        weight: Any = None,
        *,
        num_nodes: int | None = None,
        device: Device = None,
    ) -> Self:
        """Build a graph with one edge per entry. Nothing is merged or reordered.

        Args:
            u, v: (m,) node indices of the endpoints.
            weight: (m,) weights or a scalar; by default 1.
            num_nodes: by default the largest index plus 1.
            device: the graph's device; by default that of the input.
        """
        input_device = infer_device(u, v, weight)
        endpoints = as_nodes(u, "u", input_device), as_nodes(v, "v", input_device)
        if endpoints[0].ndim != 1 or endpoints[0].shape != endpoints[1].shape:
            shapes = " and ".join(str(tuple(end.shape)) for end in endpoints)
            raise InputError(f"u and v have shapes {shapes}; both need one entry per edge, (m,)")
        edges = torch.stack(
            endpoints, out=allocate_tensor((2, len(endpoints[0])), torch.int64, input_device)
        )
        edge_list = EdgeList.from_arrays(edges, weight, num_nodes)
        if not any(isinstance(value, Tensor) for value in (u, v, weight)):
            weight = edge_list.weight if edge_list.weighted else edge_list.weight.double()
            edge_list = replace(edge_list, weight=weight, default_dtype=torch.float64)
        return cls.from_edge_list(edge_list, device)

    @classmethod
    def from_edge_index(
        cls,
        edge_index: Any,
        weight: Any = None,
        *,
        num_nodes: int | None = None,
        symmetrize: Symmetrize | None = None,
        device: Device = None,
    ) -> Self:
        """Build a graph from arcs. Edges follow the order of their first arcs.

        Args:
            edge_index: (2, a) node indices.
            weight: (a,) arc weights; by default 1.
            num_nodes: by default the largest index plus 1.
            symmetrize: "sum", "mean" or "max", to combine opposite arcs; by default they must
                agree.
            device: the graph's device; by default that of the input.
        """
        arcs = EdgeList.from_arrays(edge_index, weight, num_nodes)
        return cls.from_edge_list(
            merge_opposite_arcs(arcs, symmetrize, track=isinstance(weight, Tensor)), device
        )

    @classmethod
    def from_sparse(
        cls, matrix: Any, *, symmetrize: Symmetrize | None = None, device: Device = None
    ) -> Self:
        """Build a graph from an adjacency matrix. The diagonal gives loops.

        Args:
            matrix: an (n, n) matrix of torch (any layout), torch-sparse, SciPy or NumPy.
            symmetrize: "sum", "mean" or "max", to combine opposite arcs; by default they must
                agree.
            device: the graph's device; by default that of the input.
        """
        return cls.from_edge_list(convert_matrix_to_edges(matrix, symmetrize), device)

    from_scipy = from_sparse

    @classmethod
    def from_laplacian(cls, matrix: Any, *, device: Device = None) -> tuple[Self, Tensor]:
        """Split `matrix` into a graph's Laplacian L and diag(shift).

        Args:
            matrix: (n, n) and symmetric, with no positive entry off its diagonal.
            device: the graph's device; by default that of the input.

        Returns:
            The graph, and the (n,) row sums `shift`, with 0 for those within rounding error.
                Neither follows later updates of `matrix`.
        """
        edge_list, shift = convert_laplacian_to_edges(matrix)
        graph = cls.from_edge_list(edge_list, device)
        return graph, shift.to(graph.device)

    @classmethod
    def from_networkx(
        cls,
        graph: Any,
        weight: str | None = "weight",
        *,
        symmetrize: Symmetrize | None = None,
        device: Device = None,
    ) -> Self:
        """Build a graph with the edges of `graph.edges`, in that order.

        Args:
            graph: a NetworkX graph or multigraph. Nodes keep their order, but integer labels are
                sorted.
            weight: the edge attribute, by default "weight", or None for unit weights. An edge
                without it has weight 1, or `inf` if the name is "capacity".
            symmetrize: "sum", "mean" or "max", to combine opposite arcs; required for a `DiGraph`.
            device: the graph's device; by default that of the input.
        """
        edge_list = convert_networkx_to_edges(graph, weight)
        if graph.is_directed():
            if symmetrize is None:
                raise InputError(
                    f"the NetworkX graph is directed; convert it with {SYMMETRIZE_HINT}"
                )
            edge_list = merge_opposite_arcs(edge_list, symmetrize)
        return cls.from_edge_list(edge_list, device)

    @classmethod
    def from_pyg(
        cls, data: Any, *, symmetrize: Symmetrize | None = None, device: Device = None
    ) -> Self:
        """Build a graph from a PyG object.

        Args:
            data: a `Data` or `Batch`. Weights come from `edge_weight`, never `edge_attr`.
            symmetrize: "sum", "mean" or "max", to combine opposite arcs; by default they must
                agree.
            device: the graph's device; by default that of the input.
        """
        return cls.from_edge_list(
            merge_opposite_arcs(convert_pyg_to_arcs(data), symmetrize, track=True), device
        )

    @classmethod
    def from_grid(
        cls,
        image: Any,
        *,
        mask: Any = None,
        neighbors: int | None = None,
        values: CellValues = "intensity",
        average: Average | None = None,
        channel_axis: int | None = None,
        batch_axis: int | None = None,
        device: Device = None,
    ) -> Self:
        """Build the grid graph of an image, differentiably. Nodes are cells in row-major order.

        Args:
            image: a 2D or 3D array, or a tuple of sizes for unit weights. The masked cells of a
                NumPy masked array are not nodes.
            mask: the cells that are nodes, in the shape of the grid or the batch; by default all.
            neighbors: 4 (default) or 8 in 2D, and 6 in 3D.
            values: the weight between cells of values a and b, before division by their distance.
                "intensity" (default) is exp(-d / (2 mean(d))) with d = |a - b|², and at least 1e-6.
                With "conductance" or "resistance" the cells hold that quantity. A function is
                called once, as `values(a, b)` for all edges.
            average: with those two, the quantity whose arithmetic mean joins two cells:
                "resistance" (default) or "conductance". A cell of conductance 0 connects nothing.
            channel_axis: the colour axis of `image`; by default there is none.
            batch_axis: the axis of `image` that lists images; by default there is none. The result
                is then the batch of their graphs, and `to_grid` returns this axis first.
            device: the graph's device; by default that of the input.
        """
        edge_list = convert_grid_to_edges(
            image, mask, neighbors, values, average, channel_axis, batch_axis
        )
        return cls.from_edge_list(edge_list, device)

    @classmethod
    def from_graphs(cls, graphs: Iterable["Graph"], *, device: Device = None) -> Self:
        """Build a batch of graphs: their disjoint union, with `batch` set.

        Args:
            graphs: one or more `Graph`s, whose nodes and edges keep their order.
            device: the graph's device; by default that of the input.
        """
        members = list(graphs)
        if not members or not all(isinstance(g, Graph) for g in members):
            raise InputError("from_graphs needs one or more Graphs; convert each with a from_*")
        members = members if device is None else [g.to(device) for g in members]
        if len({g.device for g in members}) > 1:
            raise InputError("the graphs are on different devices; choose one with device=")
        return join_graphs(cls, members)

    with_weight = EdgeList.with_weight

    def contract_nodes(self, labels: Any) -> tuple[Self, Tensor]:
        """Merge the nodes of each labelled region into one node.

        The regions come first, in the order of their labels, and then the other nodes; in a batch,
        within each graph. Every edge keeps its row, as a loop of weight 0 if it is inside a region.

        Args:
            labels: (n,) integers, or an image of them for a graph from `from_grid`. A negative,
                NaN or masked entry is in no region, and neither is `False`, or 0 in an image.

        Returns:
            The contracted graph, and the (n,) index in it of each node of this graph.

        >>> Graph.from_edges([0, 1, 2], [1, 2, 3]).contract_nodes([-1, 5, 5, -1])[1]
        tensor([1, 0, 0, 2])
        """
        contracted, node_map = contract_regions(self, labels)
        return self.from_edge_list(contracted), node_map

    def to(self, device: Device) -> Self:
        """Return the graph on `device`, which must support float64."""
        moved = self.from_edge_list(self, device)
        return self if moved.edges is self.edges else moved

    def to_edges(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the (m,) tensors `u`, `v` and `weight`."""
        return self.edges[0], self.edges[1], self.weight

    def to_edge_index(self) -> tuple[Tensor, Tensor]:
        """Return the (2, a) arcs and their weights: every edge, then every non-loop reversed."""
        is_non_loop = self.edges[0] != self.edges[1]
        arcs = torch.cat([self.edges, self.edges[:, is_non_loop].flip(0)], 1)
        return arcs, torch.cat([self.weight, self.weight[is_non_loop]])

    def to_scipy(self) -> Any:
        """Return the adjacency matrix as a SciPy CSR array."""
        from scipy.sparse import csr_array

        arcs, weight = self.to_edge_index()
        weight = weight.float() if weight.element_size() < 4 else weight
        entries = weight.numpy(force=True), tuple(arcs.numpy(force=True))
        return csr_array(entries, shape=(self.num_nodes, self.num_nodes))

    def to_networkx(self) -> Any:
        """Return a NetworkX `Graph` on the labels, or a `MultiGraph` if edges are parallel."""
        import networkx as nx

        has_parallel_edges = self.edges.sort(0).values.unique(dim=1).shape[1] < self.num_edges
        graph = nx.MultiGraph() if has_parallel_edges else nx.Graph()
        graph.add_nodes_from(self.labels)
        u, v = ([self.labels[node] for node in end] for end in self.edges.tolist())
        graph.add_weighted_edges_from(zip(u, v, self.weight.tolist(), strict=True))
        return graph

    def to_pyg(self) -> Any:
        """Return a PyG `Data` with `edge_index`, `edge_weight` and `batch`."""
        arcs, weight = self.to_edge_index()
        return import_pyg().data.Data(
            edge_index=arcs, edge_weight=weight, num_nodes=self.num_nodes, batch=self.batch
        )

    def to_grid(self, values: Any, fill: float = 0) -> Tensor:
        """Return node data in the shape of the image.

        Args:
            values: (n,) or (n, k) node data.
            fill: the value of the cells that are not nodes; by default 0.
        """
        if self.grid is None:
            raise InputError("this graph has no grid; build it with Graph.from_grid")
        values = as_tensor(values, "values", self.device)
        if values.shape[:1] != (self.num_nodes,):
            raise InputError(f"values needs one row for each of the {self.num_nodes} nodes")
        if not isinstance(fill, Real | Tensor | np.bool_):
            raise InputError(f"fill must be a number, got {fill!r}")
        image = values.new_full((*self.grid.shape, *values.shape[1:]), fill)
        return image.index_put((self.grid,), values)

    def to_graphs(self) -> list[Self]:
        """Split a batch into its graphs."""
        return [self] if self.batch is None else split_batch(self, self.batch)

    def incidence(self) -> Tensor:
        """Return the sparse (m, n) matrix B with (Bx)[e] = x[edges[0, e]] - x[edges[1, e]]."""
        return build_incidence(self)

    def adjacency(self) -> Tensor:
        """Return the sparse (n, n) matrix of weights, with loops on its diagonal."""
        return build_matrix(self, *self.to_edge_index(), self.num_nodes)

    def laplacian(self, shift: Any = 0) -> Tensor:
        """Return the sparse (n, n) matrix Bᵀ diag(weight) B + diag(shift).

        Args:
            shift: a scalar (default 0) or (n,).
        """
        return build_laplacian(self, *self.to_edge_index(), shift)

    to_sparse = adjacency
    to_laplacian = laplacian

    @cached_property
    def pattern(self) -> "kernels.SparsityPattern":
        """The symmetric CSR structure of the edges."""
        backend = kernels.select_backend(self.device, 2 * self.num_edges)
        return backend.build_pattern(self.edges, self.num_nodes)

    def components(self) -> Tensor:
        """Return the (n,) index of each node's connected component."""
        return label_components(self.pattern, self.weight)

    def __repr__(self) -> str:
        batch_field = f", num_graphs={self.num_graphs}" if self.batch is not None else ""
        dtype = str(self.weight.dtype).removeprefix("torch.")
        return (
            f"Graph(num_nodes={self.num_nodes}, num_edges={self.num_edges}{batch_field}, "
            f"dtype={dtype}, device={self.device})"
        )
