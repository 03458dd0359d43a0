"""Transforms of a `Data` or a `Batch`. Weights come from `edge_weight`, if there is one."""

from dataclasses import dataclass
from typing import Any

import torch
from torch_geometric.data import Data
from torch_geometric.transforms import BaseTransform

from torchflow.diffusion import diffusion_matrix
from torchflow.diffusion.normalized_laplacian import Normalization
from torchflow.electrical import (
    current_flow_closeness,
    effective_resistance,
    resistance_embedding,
    resistance_shortcuts,
)
from torchflow.errors import InputError
from torchflow.integrations.pyg.attributes import (
    append_arcs,
    get_arc_attributes,
    replace_arcs,
    set_arc_attribute,
    set_node_attribute,
)
from torchflow.validation import check_count


@dataclass(eq=False, kw_only=True)
class AddResistanceFeatures(BaseTransform):
    """Add each arc's effective resistance, and optionally node features.

    Attributes:
        attr_name: the attribute for the (a,) resistances. None appends them to `edge_attr`.
            Default "edge_resistance".
        closeness: whether to add `current_flow_closeness` as `closeness`. Default False.
        embedding_dim: if above 0, the width of a `resistance_embedding` attribute. Default 0.
        eps: the relative error of an estimate, as in `effective_resistance`. Default None: exact.
        seed: the seed of the projections. Default 0.
    """

    attr_name: str | None = "edge_resistance"
    closeness: bool = False
    embedding_dim: int = 0
    eps: float | None = None
    seed: int = 0

    def forward(self, data: Data) -> Data:
        resistance = effective_resistance(data, eps=self.eps, seed=self.seed)
        if self.attr_name is not None:
            set_arc_attribute(data, self.attr_name, resistance)
        else:
            columns = [resistance]
            if data.edge_attr is not None:
                edge_attr = get_arc_attributes(data).get("edge_attr")
                if edge_attr is None:
                    raise InputError("edge_attr must have one row for each column of edge_index")
                columns.insert(0, torch.as_tensor(edge_attr, device=resistance.device))
            set_arc_attribute(data, "edge_attr", torch.column_stack(columns))
        if self.closeness:
            closeness = current_flow_closeness(data, eps=self.eps, seed=self.seed)
            set_node_attribute(data, "closeness", closeness)
        if check_count(self.embedding_dim, "embedding_dim"):
            embedding = resistance_embedding(data, self.embedding_dim, seed=self.seed)
            set_node_attribute(data, "resistance_embedding", embedding)
        return data


@dataclass(eq=False)
class ResistanceRewiring(BaseTransform):
    """Add the edges of `resistance_shortcuts` to each graph, in both directions.

    The new arcs follow their graph's old ones, and are marked in the mask `edge_is_new`. They have
    zeros in every edge attribute except the weight.

    Attributes:
        num_edges: the maximum number of new edges for each graph.
        new_weight: the weight of a new edge. Default 1.
        seed: as in `resistance_shortcuts`. Default 0.
    """

    num_edges: int
    new_weight: float = 1.0
    seed: int = 0

    def forward(self, data: Data) -> Data:
        endpoints = resistance_shortcuts(
            data, self.num_edges, new_weight=self.new_weight, seed=self.seed
        )
        arcs = torch.cat((data.edge_index, endpoints, endpoints.flip(0)), 1)
        is_new = torch.arange(arcs.shape[1], device=arcs.device) >= data.edge_index.shape[1]
        attributes = {
            name: append_arcs(data, name, values, 2 * endpoints.shape[1])
            for name, values in get_arc_attributes(data).items()
        }
        attributes["edge_is_new"] = is_new | attributes.get("edge_is_new", False)
        if "edge_weight" in attributes:
            weight = torch.as_tensor(attributes["edge_weight"], device=arcs.device)
            attributes["edge_weight"] = torch.where(is_new, self.new_weight, weight)
        elif self.new_weight != 1:
            attributes["edge_weight"] = torch.where(is_new, float(self.new_weight), 1.0)
        return replace_arcs(data, arcs, attributes)


@dataclass(eq=False)
class DiffusionRewiring(BaseTransform):
    """Replace the arcs by the entries of `diffusion_matrix`, as a sparse form of PyG's `GDC`.

    Each node gets arcs from the k nodes with the largest values of a diffusion from it, itself
    included, with those values as `edge_weight`. They are differentiable in the old weights. The
    new graph is directed, and the other edge attributes are dropped.

    Attributes:
        k: the maximum number of arcs into each node.
        t: the time of `heat_kernel`. Default None: use `pagerank`.
        restart: the restart probability of `pagerank`, instead of `t`. Default None: 0.15.
        normalization: as in `heat_kernel`. Default "random_walk".
    """

    k: int
    t: Any = None
    restart: Any = None
    normalization: Normalization = "random_walk"

    def forward(self, data: Data) -> Data:
        matrix = diffusion_matrix(
            data, self.k, t=self.t, restart=self.restart, normalization=self.normalization
        )
        return replace_arcs(data, matrix.indices(), {"edge_weight": matrix.values()})
