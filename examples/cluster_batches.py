"""Train a graph network on mini-batches of clusters, as Cluster-GCN does. Needs the `pyg` extra."""

import torch
from torch_geometric.data import Data
from torch_geometric.nn import GCN

import torchflow as tf
from torchflow.graph import generators

NUM_CLUSTERS, CLUSTERS_PER_BATCH = 12, 3

# Each node's features are a smooth signal plus noise. Its label is the signal's sign.
torch.manual_seed(0)
g = generators.mesh(500)
signal = tf.heat_kernel(g, torch.randn(g.num_nodes), 5.0).float()
features = (signal / signal.std())[:, None] + 2 * torch.randn(g.num_nodes, 2)
data = Data(features, g.to_edge_index()[0], y=(signal > signal.median()).long())

partition = tf.partition(data, NUM_CLUSTERS)
print(f"{NUM_CLUSTERS} clusters contain {1 - partition.value / g.num_edges:.0%} of the edges")

model = GCN(2, 16, num_layers=2, out_channels=2)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
for _ in range(10):
    for cluster_ids in torch.randperm(NUM_CLUSTERS).split(CLUSTERS_PER_BATCH):
        # The subgraph includes the edges between the selected clusters.
        batch = data.subgraph(torch.isin(partition.labels, cluster_ids))
        loss = torch.nn.functional.cross_entropy(model(batch.x, batch.edge_index), batch.y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

accuracy = (model(data.x, data.edge_index).argmax(1) == data.y).float().mean()
print(f"accuracy on the whole graph: {accuracy:.0%}")
