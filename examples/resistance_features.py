"""A PyG model that distinguishes one cycle from two, which message passing alone cannot.

In both cases every node has two neighbours, so all node embeddings are equal. The resistance of
an edge on a cycle of k nodes is 1 - 1/k, which separates the classes.
"""

import torch
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GINEConv, global_mean_pool

from torchflow.integrations.pyg import AddResistanceFeatures


def create_cycles(*sizes: int) -> Data:
    nodes = torch.arange(sum(sizes))
    arcs = torch.stack((nodes, torch.cat([cycle.roll(1) for cycle in nodes.split(sizes)])))
    return Data(torch.ones(len(nodes), 1), torch.cat((arcs, arcs.flip(0)), 1), y=len(sizes) - 1)


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.classify = torch.nn.Linear(1, 16), torch.nn.Linear(16, 2)
        self.conv = GINEConv(torch.nn.Linear(16, 16), edge_dim=1)

    def forward(self, batch: Batch) -> torch.Tensor:
        x = self.conv(self.embed(batch.x), batch.edge_index, batch.edge_attr).relu()
        return self.classify(global_mean_pool(x, batch.batch))


def train_and_evaluate(batch: Batch) -> float:
    torch.manual_seed(0)
    model = Model()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    for _ in range(60):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(batch), batch.y).backward()
        optimizer.step()
    return float((model(batch).argmax(1) == batch.y).float().mean())


graphs = [
    create_cycles(*sizes) for n in (8, 9, 10) for sizes in [(n,), (3, n - 3), (n,), (4, n - 4)]
]
batch = AddResistanceFeatures(attr_name=None)(Batch.from_data_list(graphs))
batch.edge_attr = (batch.edge_attr - batch.edge_attr.mean()) / batch.edge_attr.std()
accuracy = train_and_evaluate(batch)
batch.edge_attr.zero_()
baseline = train_and_evaluate(batch)
print(f"accuracy: {baseline:.0%} without resistances, {accuracy:.0%} with them")
assert (baseline, accuracy) == (0.5, 1)
