"""A small graph transformer on MUTAG, with positional and structural encodings.

    python examples/mutag_encodings.py DIRECTORY

DIRECTORY holds `MUTAG_A.txt` and the other files of the TU data set. Without it, the model is
trained on a few generated molecules, whose class is whether they have a ring of five or of six.

The model has no message passing. Eigenvectors and return probabilities are node features, and
resistances bias the attention. Each is computed once, for the whole data set in one call.
"""

import argparse

import torch
from torch import Tensor, nn
from torch_geometric.data import Batch, Data
from torch_geometric.io import read_tu_data
from torch_geometric.loader import DataLoader
from torch_geometric.transforms import Compose
from torch_geometric.utils import to_dense_batch, to_undirected

from torchflow.integrations import pyg

NUM_VECTORS, WALK_LENGTH, WIDTH, NUM_HEADS = 4, 8, 32, 4


def read_molecules(directory: str) -> list[Data]:
    data, slices, _ = read_tu_data(directory, "MUTAG")
    features = data.x.split(slices["x"].diff().tolist())
    arcs = data.edge_index.split(slices["edge_index"].diff().tolist(), 1)
    parts = zip(features, arcs, data.y[:, None], strict=True)
    return [Data(x, edge_index, y=y) for x, edge_index, y in parts]


def generate_molecule(index: int) -> Data:
    """Return a chain of atoms, of which the first five or six form a ring."""
    label, size = index % 2, 8 + index % 7
    bonds = torch.tensor([[0, *range(size - 1)], [4 + label, *range(1, size)]])
    return Data(torch.ones(size, 1), to_undirected(bonds), y=torch.tensor([label]))


class GraphTransformer(nn.Module):
    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.embed = nn.Linear(num_features + NUM_VECTORS + WALK_LENGTH, WIDTH)
        self.normalize_walks = nn.BatchNorm1d(WALK_LENGTH)
        self.decay = nn.Parameter(torch.linspace(0, 2, NUM_HEADS)[:, None, None])
        self.attention = nn.MultiheadAttention(WIDTH, NUM_HEADS, batch_first=True)
        self.classify = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 2))

    def forward(self, batch: Batch) -> Tensor:
        vectors, resistance = batch.laplacian_eigenvector_pe, batch.resistance_matrix
        if self.training:  # an eigenvector's sign carries no information
            signs = torch.randn(batch.num_graphs, NUM_VECTORS).sign()
            vectors = vectors * signs[batch.batch]
        x = torch.cat((batch.x, vectors, self.normalize_walks(batch.random_walk_pe)), 1)
        x, is_node = to_dense_batch(self.embed(x), batch.batch, max_num_nodes=resistance.shape[1])
        bias = (-self.decay * resistance[:, None]).where(is_node[:, None, None], -torch.inf)
        x = (x + self.attention(x, x, x, attn_mask=bias.flatten(0, 1))[0]).relu()
        return self.classify((x * is_node[:, :, None]).mean(1))


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("directory", nargs="?", help="the files of MUTAG")
parser.add_argument("--epochs", type=int, default=30)
options = parser.parse_args()

torch.manual_seed(0)
if options.directory:
    molecules = read_molecules(options.directory)
else:
    molecules = [generate_molecule(index) for index in range(20)]
encode = Compose(
    [
        pyg.AddLaplacianEigenvectorPE(NUM_VECTORS),
        pyg.AddRandomWalkPE(WALK_LENGTH),
        pyg.AddResistanceMatrix(disconnected_value=100.0),
    ]
)
molecules = encode(Batch.from_data_list(molecules)).to_data_list()
test_batch = Batch.from_data_list(molecules[::5])
training_set = [molecule for index, molecule in enumerate(molecules) if index % 5]

model = GraphTransformer(test_batch.num_node_features)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(options.epochs):
    for batch in DataLoader(training_set, batch_size=32, shuffle=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch), batch.y).backward()
        optimizer.step()
accuracy = float((model.eval()(test_batch).argmax(1) == test_batch.y).float().mean())
majority = float(test_batch.y.bincount().max() / test_batch.num_graphs)
print(f"test accuracy: {accuracy:.0%}, against {majority:.0%} for the majority class")
