"""Positional and structural encodings of a `Data` or a whole `Batch`.

The first two transforms have the names, leading parameters and attributes of PyG's own.
"""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.transforms import BaseTransform

from torchflow.diffusion import compute_return_probabilities, lowest_eigenpairs
from torchflow.diffusion.normalized_laplacian import Normalization
from torchflow.electrical import compute_resistance_matrix
from torchflow.errors import InputError
from torchflow.integrations.pyg.attributes import set_graph_attribute, set_node_attribute
from torchflow.validation import check_count


@dataclass(eq=False)
class AddLaplacianEigenvectorPE(BaseTransform):
    """Add each graph's k lowest eigenvectors after its null space, as (n, k) node features.

    A graph with fewer has zeros beyond them. The signs, and the basis of a repeated eigenvalue,
    depend on the graph alone; see `lowest_eigenpairs`.

    Attributes:
        k: the number of eigenvectors.
        attr_name: the attribute for the vectors. None appends them to `x`. Default
            "laplacian_eigenvector_pe".
        is_undirected: has no effect, and is accepted as PyG's transform takes it. The arcs must be
            symmetric. Default True.
        normalization: as in `lowest_eigenpairs`. Default "symmetric".
        values_attr_name: an attribute for the (graphs, k) eigenvalues, which are 0 where the
            vectors are. Default None: they are not added.
    """

    k: int
    attr_name: str | None = "laplacian_eigenvector_pe"
    is_undirected: bool = True
    _: KW_ONLY
    normalization: Normalization = "symmetric"
    values_attr_name: str | None = None

    def forward(self, data: Data) -> Data:
        pairs = lowest_eigenpairs(
            data, self.k, normalization=self.normalization, skip_null_space=True
        )
        if self.values_attr_name is not None:
            values = pairs.values.reshape(-1, self.k)
            set_graph_attribute(data, self.values_attr_name, values.where(values.isfinite(), 0))
        return _add_node_features(data, self.attr_name, pairs.vectors)


@dataclass(eq=False)
class AddRandomWalkPE(BaseTransform):
    """Add `compute_return_probabilities` as (n, walk_length) node features.

    Attributes:
        walk_length: the number of steps.
        attr_name: the attribute for the probabilities. None appends them to `x`. Default
            "random_walk_pe".
    """

    walk_length: int
    attr_name: str | None = "random_walk_pe"

    def forward(self, data: Data) -> Data:
        num_steps = check_count(self.walk_length, "walk_length", 1)
        probabilities = compute_return_probabilities(data, num_steps)
        return _add_node_features(data, self.attr_name, probabilities)


@dataclass(eq=False)
class AddResistanceMatrix(BaseTransform):
    """Add `compute_resistance_matrix` as a (graphs, N, N) attribute, in `to_dense_batch`'s layout.

    Attributes:
        max_num_nodes: N. Graphs that are transformed one by one need it, so that they can be
            collated. Default None: the largest node count.
        attr_name: the attribute for the matrices. Default "resistance_matrix".
        fill_value: the entries beyond a graph's nodes. Default 0.
        disconnected_value: the entries between two components of a graph. Default None: `inf`.
    """

    max_num_nodes: int | None = None
    attr_name: str = "resistance_matrix"
    _: KW_ONLY
    fill_value: float = 0.0
    disconnected_value: float | None = None

    def forward(self, data: Data) -> Data:
        matrices = compute_resistance_matrix(data, fill_value=self.fill_value)
        if self.disconnected_value is not None:
            is_node = matrices.diagonal(0, 1, 2) == 0  # or padding, if `fill_value` is 0 too
            is_disconnected = matrices.isinf() & is_node[:, None] & is_node[:, :, None]
            matrices = matrices.masked_fill(is_disconnected, self.disconnected_value)
        if self.max_num_nodes is not None:
            padding = check_count(self.max_num_nodes, "max_num_nodes") - matrices.shape[1]
            if padding < 0:
                raise InputError(
                    f"max_num_nodes is {self.max_num_nodes}, but a graph has {matrices.shape[1]} "
                    "nodes"
                )
            matrices = torch.nn.functional.pad(matrices, (0, padding) * 2, value=self.fill_value)
        set_graph_attribute(data, self.attr_name, matrices)
        return data


def _add_node_features(data: Data, attr_name: str | None, features: Tensor) -> Data:
    """Set the attribute `attr_name`, or if that is None append `features` to `x`."""
    if attr_name is None and data.x is not None:
        # Integer features, such as atom types, must not truncate the encoding.
        features = features.to(data.x.dtype) if data.x.is_floating_point() else features
        features = torch.column_stack((data.x.to(features.dtype), features))
    set_node_attribute(data, attr_name or "x", features)
    return data
