"""Seeded families of graphs, each a function of the approximate edge count."""

import math
from collections.abc import Callable

import torch

import torchflow as tf
from torchflow import Graph
from torchflow.graph import generators


def _get_square_shape(edges: int) -> tuple[int, int]:
    return (max(3, round(math.sqrt(edges / 2))),) * 2


def _get_cube_shape(edges: int) -> tuple[int, ...]:
    return (max(2, round((edges / 3) ** (1 / 3))),) * 3


def _create_generator() -> torch.Generator:
    return torch.Generator().manual_seed(1)


def create_star_of_cliques(edges: int) -> Graph:
    """Return cliques that are each connected to one hub by a single edge."""
    size = max(4, round(edges ** (1 / 3)))
    clique = torch.combinations(torch.arange(size)).T
    first = 1 + size * torch.arange(max(2, edges // clique.shape[1]))
    spokes = torch.stack((torch.zeros_like(first), first))
    return Graph.from_edges(*torch.cat(((clique[:, None] + first[:, None]).flatten(1), spokes), 1))


def create_weighted_cliques(edges: int) -> Graph:
    """The star of cliques, with random weights from 1 to 100."""
    g = create_star_of_cliques(edges)
    return g.with_weight(
        100 ** torch.rand(g.num_edges, dtype=torch.float64, generator=_create_generator())
    )


def create_small_world(edges: int) -> Graph:
    """A ring on which each node joins the next three, with 1% of the ends moved at random."""
    size = max(8, edges // 3)
    u = torch.arange(size).repeat(3)
    v = (u + torch.arange(1, 4).repeat_interleave(size)) % size
    random_ends = torch.randint(size, v.shape, generator=_create_generator())
    return Graph.from_edges(
        u, v.where(torch.rand(len(v), generator=_create_generator()) >= 0.01, random_ends)
    )


def create_grid_with_hubs(edges: int) -> Graph:
    """A grid, and eight hubs that share a tenth of the edges."""
    grid = generators.grid(*_get_square_shape(edges * 9 // 10))
    ends = torch.randint(grid.num_nodes, (max(8, edges // 10),), generator=_create_generator())
    spokes = torch.stack((ends, grid.num_nodes + torch.arange(len(ends)) % 8))
    return Graph.from_edges(*torch.cat((grid.edges, spokes), 1))


def create_smooth_grid(edges: int) -> Graph:
    """A grid whose weights vary slowly over six orders of magnitude."""
    side, _ = _get_square_shape(edges)
    grid = generators.grid(side, side)
    row, column = (part.double().mean(0) / side for part in (grid.edges // side, grid.edges % side))
    return grid.with_weight(1e3 ** ((7 * row).sin() * (5 * column + 2 * row).cos()))


def shuffle_graph(g: Graph) -> Graph:
    """The same graph, with its nodes and its edges in random order."""
    label = torch.randperm(g.num_nodes, generator=_create_generator())
    order = torch.randperm(g.num_edges, generator=_create_generator())
    return Graph.from_edges(*label[g.edges[:, order]], g.weight[order], num_nodes=g.num_nodes)


def create_tetrahedral_mesh(edges: int) -> Graph:
    """The Delaunay tetrahedra of uniform points in a cube."""
    from scipy.spatial import Delaunay

    points = torch.rand(max(8, edges * 2 // 15), 3, generator=_create_generator())
    indptr, indices = map(torch.from_numpy, Delaunay(points.numpy()).vertex_neighbor_vertices)
    u = torch.repeat_interleave(indptr.diff())
    return Graph.from_edges(u[u < indices], indices[u < indices])


def create_geometric_graph(edges: int) -> Graph:
    """Uniform points in a square, each joined to those within a radius, 8 on average."""
    from scipy.spatial import KDTree

    points = torch.rand(max(12, edges // 4), 2, generator=_create_generator()).numpy()
    radius = math.sqrt(8 / (math.pi * len(points)))
    pairs = KDTree(points).query_pairs(radius, output_type="ndarray")
    return Graph.from_edges(*pairs.T, num_nodes=len(points))


def create_block_model(edges: int) -> Graph:
    """Random edges, 5 for each node, of which 99% stay within one of 50 communities."""
    size, generator = max(2, edges // 250), _create_generator()
    u, v = torch.randint(50 * size, (2, edges), generator=generator)
    is_inside = torch.rand(edges, generator=generator) < 0.99
    return Graph.from_edges(u, torch.where(is_inside, u - u % size + v % size, v))


def create_honeycomb(edges: int) -> Graph:
    """A hexagonal lattice with log-normal weights."""
    side = max(4, round(math.sqrt(edges / 1.5)))
    u, v = generators.grid(side, side).edges
    is_kept = (u // side == v // side) | ((u // side + u % side) % 2 == 0)
    weight = torch.randn(len(u), dtype=torch.float64, generator=_create_generator()).exp()
    return Graph.from_edges(u[is_kept], v[is_kept], weight[is_kept])


def create_grid_flow_problem(
    *shape: int, device: str = "cpu"
) -> tuple[Graph, torch.Tensor, torch.Tensor]:
    """A grid of random integer capacities, with its first face and its last."""
    g = generators.grid(*shape, weights="integer", device=device)
    layer = torch.arange(g.num_nodes, device=device) // math.prod(shape[1:])
    return g, layer == 0, layer == shape[0] - 1


def create_interior_point_grid(edges: int) -> Graph:
    """Return a grid weighted by the squared residual capacities of a nearly maximum flow."""
    g, source, sink = create_grid_flow_problem(*_get_square_shape(edges))
    flow = tf.max_flow(g, source, sink, method="electrical", eps=1e-3).flow
    return g.with_weight((g.weight - flow.abs()).clamp(min=1e-3).square())


def create_disjoint_grids(edges: int) -> Graph:
    """Grids of 2 to 20 nodes a side."""
    sides = torch.randint(2, 21, (max(2, edges // 280),), generator=_create_generator()).tolist()
    grids = {side: generators.grid(side, side, weights="integer") for side in set(sides)}
    graph_batch = Graph.from_graphs([grids[side] for side in sides])
    return Graph.from_edges(*graph_batch.edges, graph_batch.weight.double())


FAMILIES: dict[str, Callable[[int], Graph]] = {
    "grid": lambda m: generators.grid(*_get_square_shape(m)),
    "anisotropic": lambda m: generators.grid(*_get_square_shape(m), weights="anisotropic"),
    "contrast": lambda m: generators.grid(*_get_square_shape(m), weights="contrast", seed=1),
    "3d-grid": lambda m: generators.grid(*_get_cube_shape(m)),
    "image": lambda m: generators.image(*_get_square_shape(m), seed=1),
    "mesh": lambda m: generators.mesh(m // 3, seed=1),
    "road": lambda m: generators.road(m * 8 // 9, seed=1),
    "knn": lambda m: generators.knn(max(12, m // 6), 10, seed=1),
    "power-law": lambda m: generators.power_law(m // 5, seed=1),
    "tree": lambda m: generators.tree(m + 1, seed=1),
    "path": lambda m: generators.path(m + 1),
    "star-of-cliques": create_star_of_cliques,
    "hubs-on-grid": create_grid_with_hubs,
    "smooth-weights": create_smooth_grid,
    "shuffled": lambda m: shuffle_graph(generators.grid(*_get_square_shape(m), weights="integer")),
    "late-flow": create_interior_point_grid,
    "components": create_disjoint_grids,
}
