import pytest
import torch

from tests.graphs import make_random_tensor
from torchflow import kernels
from torchflow.graph import Graph, generators
from torchflow.linalg.single_pass_solver import SinglePassSolver
from torchflow.linalg.system import LaplacianSystem

GRAPHS = {
    "grid": lambda device: generators.grid(24, 24, weights="integer", device=device),
    "road": lambda device: generators.road(900, device=device),
    "components": lambda device: Graph.from_graphs(
        [generators.grid(22, 22, device=device), generators.path(3, device=device)]
    ),
}


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.parametrize("rtol", [1e-3, 1e-9])  # float32 cannot reach the second in one pass
def test_residuals_meet_rtol(device, name, rtol):
    g, backend = GRAPHS[name](device), kernels.Backend()
    g = g.with_weight(1e14 * g.weight.double())
    laplacian, label = g.laplacian().to_dense(), g.components()
    flow = make_random_tensor(device, g.num_edges, 6) * 1e6 ** label[g.edges[0], None]
    b = g.incidence().to_dense().T @ flow
    with kernels.override_backend(backend):
        system = LaplacianSystem(g.pattern, g.weight, g.weight.new_zeros(g.num_nodes))
        x = SinglePassSolver(system, 4, rtol, backend).solve_block(b)
    for component in label.unique():
        rows = label == component
        residual = (b - laplacian @ x)[rows]
        assert (residual.norm(dim=0) <= rtol * b[rows].norm(dim=0)).all()
        torch.testing.assert_close(x[rows].mean(0), x.new_zeros(6), atol=1e-18, rtol=0)
