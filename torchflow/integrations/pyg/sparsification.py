"""The transform that sparsifies a `Data` or a `Batch`."""

from dataclasses import dataclass

from torch_geometric.data import Data
from torch_geometric.transforms import BaseTransform

from torchflow.integrations.pyg.attributes import (
    get_arc_attributes,
    replace_arcs,
    select_arcs,
    set_graph_attribute,
)
from torchflow.sparsifiers import sparsify
from torchflow.sparsifiers.sparsifier import Method


@dataclass(eq=False, kw_only=True)
class Sparsify(BaseTransform):
    """Keep the arcs that `sparsify` selects, each with its row of every edge attribute.

    The new weights become `edge_weight`, and `spectral_eps` has each graph's measured eps. Loops
    are dropped.

    Attributes:
        eps: the spectral error, as in `sparsify`. Default None.
        num_edges: the number of undirected edges of each graph, as in `sparsify`. Default None.
        method: as in `sparsify`. Default "auto".
        seed: the random seed. Default 0.
    """

    eps: float | None = None
    num_edges: int | None = None
    method: Method = "auto"
    seed: int = 0

    def forward(self, data: Data) -> Data:
        result = sparsify(
            data, eps=self.eps, num_edges=self.num_edges, method=self.method, seed=self.seed
        )
        attributes = {
            name: select_arcs(data, name, values, result.edge_ids)
            for name, values in get_arc_attributes(data).items()
        }
        attributes["edge_weight"] = result.weight
        data = replace_arcs(data, data.edge_index[:, result.edge_ids], attributes)
        set_graph_attribute(data, "spectral_eps", result.eps.reshape(-1))
        return data
