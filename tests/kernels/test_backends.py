"""Every backend against the plain torch definitions, and those against dense algebra."""

import numpy as np
import pytest
import scipy.sparse.csgraph
import torch

from torchflow.kernels import Backend, CGState, Csr, Laplacian, Segments, select_backend

REFERENCE_BACKEND = Backend()
F32, F64 = torch.float32, torch.float64


@pytest.fixture(params=["torch", "numba", "triton"])
def backend(request, device, monkeypatch, force_multithreading):
    if request.param == "numba":
        if device.type != "cpu":
            pytest.skip("Numba runs on the CPU")
        return select_backend(device, 2**40)
    if request.param == "triton":
        triton_backend = pytest.importorskip("torchflow.kernels._triton.backend")
        monkeypatch.setattr(
            triton_backend, "MAX_PROGRAMS", 2
        )  # so that a program takes several tiles
        if device.type == "cpu":  # the interpreter takes as long for any tile, so use few
            width = request.node.callspec.params.get("width", 1)
            monkeypatch.setattr(
                triton_backend, "TILE", 256 * triton_backend._get_tile_shape(width)[1]
            )
        return triton_backend.TritonBackend()
    return REFERENCE_BACKEND


def make_edge_case_edges(device, size=600):
    """Return edges with empty rows, two hubs, loops and parallel edges."""
    rng = np.random.default_rng(size)
    u, v = rng.integers(5, size - 5, (2, 2 * size))
    spokes = rng.integers(5, size - 5, 700)
    u, v = np.r_[u, np.full(600, 7), np.full(100, 90)], np.r_[v, spokes]
    return torch.tensor(np.stack([u, v]), device=device), size


def make_edge_case_matrix(device, dtype=F64):
    edges, size = make_edge_case_edges(device)
    pattern = REFERENCE_BACKEND.build_pattern(edges, size)
    weight = make_noise((edges.shape[1],), device, dtype).exp()
    weight[::7] = 0
    return Csr(pattern.indptr, pattern.indices, weight[pattern.edge], size)


def make_noise(shape, device, dtype, seed=0):
    return torch.tensor(np.random.default_rng(seed).normal(size=shape), device=device).to(dtype)


def densify(matrix):
    out = matrix.values.new_zeros(matrix.num_rows, matrix.num_columns)
    return out.index_put_((matrix.rows, matrix.indices.long()), matrix.values, accumulate=True)


def make_random_state(matrix, width):
    size, device, dtype = matrix.num_rows, matrix.values.device, matrix.values.dtype
    shift, damping = make_noise((2, size), device, dtype).abs()
    r, y, z, p, q = make_noise((5, size, width), device, dtype, 1)
    x = make_noise((size + 1, width), device, dtype, 2)
    x[-1] = 0
    curvature = torch.full((width,), 1e3, dtype=F64, device=device)
    if width > 1:
        curvature[-1], z[:, 0] = 0, 0  # a restarted column, and a finished one
    max_step = (torch.arange(width, device=device) % 3 != 2).double()
    scalars = curvature, max_step, curvature.new_zeros(2, width)
    return CGState(Laplacian(matrix, shift), damping / 50, x, r, y, z, p, q, *scalars)


def assert_close(actual, expected):
    tolerance = 1e-4 if F32 in (actual.dtype, expected.dtype) else 1e-11
    scale = float(expected.abs().max()) if expected.numel() else 0
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance * scale)


def test_adjacency(backend, device):
    edges, size = make_edge_case_edges(device)
    pattern = backend.build_pattern(edges, size)
    expected = [[] for _ in range(size)]
    for edge, (u, v) in enumerate(edges.T.tolist()):
        if u != v:
            expected[u].append((v, edge))
            expected[v].append((u, edge))
    entries = list(zip(pattern.indices.tolist(), pattern.edge.tolist(), strict=True))
    bounds = pattern.indptr.tolist()
    assert [entries[bounds[i] : bounds[i + 1]] for i in range(size)] == expected


def test_components(backend, device):
    matrix = make_edge_case_matrix(device)
    matrix = matrix.with_values(matrix.values * (matrix.values > 3))
    count, label = scipy.sparse.csgraph.connected_components(densify(matrix).cpu().numpy())
    actual = backend.label_components(matrix)
    assert (actual[0].tolist(), actual[1]) == (label.tolist(), count)


@pytest.mark.parametrize("dtype", [F32, F64])
def test_aggregate_and_contract(backend, device, dtype):
    matrix = make_edge_case_matrix(device, dtype)
    degree = backend.sum_rows(matrix)
    assert_close(degree, densify(matrix).sum(1))
    excluded = (degree == 0) | (torch.arange(len(degree), device=device) % 9 == 0)
    label, count = backend.find_aggregates(matrix, excluded)
    assert torch.equal(label, REFERENCE_BACKEND.find_aggregates(matrix, excluded)[0])
    assert torch.equal(label == count, excluded) and 0 < count < len(label) / 2

    parts = backend.group_items(label, count)
    member = torch.nn.functional.one_hot(label.long()).to(dtype)
    assert torch.equal(parts.members.long(), member.T[:count].nonzero()[:, 1])
    assert torch.equal(parts.indptr.diff().long(), member.sum(0)[:count].long())
    for scale in (None, make_noise(degree.shape, device, dtype)):
        coarse, outside = backend.contract_adjacency(matrix, parts, scale)
        scaled = member if scale is None else member * scale[:, None]
        expected = (scaled.T @ densify(matrix) @ scaled).fill_diagonal_(0)
        assert_close(densify(coarse), expected[:count, :count])
        assert_close(outside, expected[:count, count])


@pytest.mark.parametrize(("dtype", "width"), [(F64, 1), (F32, 3), (F64, 37)])
def test_multiply(backend, device, dtype, width):
    matrix = make_edge_case_matrix(device, dtype)
    x, out = make_noise((2, matrix.num_rows, width), device, dtype)
    backend.bind_spmm(matrix, x, out)()
    assert_close(out, densify(matrix) @ x)
    backend.bind_dense_product(densify(matrix).double(), x, out.zero_())()
    assert_close(out, densify(matrix) @ x)


def compute_dense_step(name, fine, parts, coarse):
    """Return the fields that the kernel `name` must produce, by dense algebra."""
    weights = densify(fine.matrix.adjacency)
    laplacian = torch.diag(weights.sum(1) + fine.matrix.shift) - weights
    residual, damping = fine.r - laplacian @ fine.y, fine.damping[:, None]
    if name == "residual":
        return [(fine.z, residual)]
    if name == "smoother":
        return [(fine.z, fine.y + damping * residual)]
    if name == "prolongation":
        return [(fine.y, fine.y + coarse.x[parts.label])]
    if name == "restriction":
        member = torch.nn.functional.one_hot(parts.label.long())[:, : parts.count]
        sums = member.T.to(residual.dtype) @ residual
        return [(coarse.r, sums), (coarse.y, coarse.damping[:, None] * sums)]
    kept = float(name != "first")
    x, p, q, product = kept * fine.x[:-1], kept * fine.p, kept * fine.q, laplacian @ fine.z
    zw, zr, zq = ((fine.z * each).sum(0).double() for each in (product, fine.r, q))
    beta = torch.where(fine.curvature * fine.max_step > 0, -zq / fine.curvature, 0.0)
    curvature = zw + beta * zq
    alpha = torch.where(curvature > 0, zr / curvature, 0.0).clamp(-fine.max_step, fine.max_step)
    p, q = fine.z + beta * p, product + beta * q
    r = fine.r - alpha * q
    fields = [(fine.x[:-1], x + alpha * p)]
    if name != "last":
        fields += [(fine.r, r), (fine.y, damping * r), (fine.p, p), (fine.q, q)]
        fields.append((fine.curvature, curvature))
    if name == "middle":
        fields.append((fine.squares, torch.stack((r, fine.z)).square().sum(1)))
    return fields


@pytest.mark.parametrize(("dtype", "width"), [(F64, 1), (F32, 1), (F64, 3), (F32, 16)])
@pytest.mark.parametrize(
    "name", ["residual", "restriction", "prolongation", "smoother", "first", "middle", "last"]
)
def test_solver_kernels_match_dense_algebra(backend, device, name, dtype, width):
    matrix = make_edge_case_matrix(device, dtype)
    parts = REFERENCE_BACKEND.group_items(
        *REFERENCE_BACKEND.find_aggregates(matrix, REFERENCE_BACKEND.sum_rows(matrix) == 0)
    )
    width = backend.get_block_width(matrix, width)
    fine, coarse = (
        make_random_state(matrix, width),
        make_random_state(REFERENCE_BACKEND.contract_adjacency(matrix, parts)[0], width),
    )
    fields = compute_dense_step(name, fine, parts, coarse)
    if name == "residual":
        backend.bind_residual(fine.matrix, fine.y, fine.r, fine.z)()
    elif name == "smoother":
        backend.bind_smoother(fine)()
    elif name in ("restriction", "prolongation"):
        getattr(backend, f"bind_{name}")(fine, parts, coarse)()
    else:
        backend.bind_cg_step(fine, first=name == "first", last=name == "last")()
    for actual, expected in fields:
        assert_close(actual.to(dtype), expected.to(dtype))


@pytest.mark.parametrize("count", [1, 7])
def test_moments_and_rescale(backend, device, count):
    block, out = make_noise((500, 4), device, F32), make_noise((500, 4), device, F64, 1)
    label = (torch.arange(500, device=device) // 3 % count).int()
    member = torch.nn.functional.one_hot(label.long()).double()
    expected = member.T @ torch.stack((block.double(), block.double() ** 2))
    assert_close(backend.compute_moments(block, Segments(label, count)), expected)
    affine, before = make_noise((2, count, 4), device, F64), out.clone()
    backend.bind_rescale(block, Segments(label, count), affine, out, add=True)()
    assert_close(out, before + member @ affine[0] * block + member @ affine[1])
    sums, averaging = expected[0], 1 / member.sum(0)[:, None]
    for scale in (None, affine[0]):
        backend.bind_centering(block, Segments(label, count), (sums, averaging, scale), out)()
        centered = block - member @ (sums * averaging)
        assert_close(out, centered if scale is None else member @ scale * centered)


def multiply_and_add(factor, x, offset):
    return (factor * x + offset,)


@pytest.mark.parametrize("shape", [(1,), (3,), (1, 3), (20, 1)])
def test_elementwise_inputs_broadcast_across_chunks(backend, device, monkeypatch, shape):
    monkeypatch.setattr("torchflow.kernels._numba.backend.ELEMENTWISE_CHUNK_ROWS", 8)
    x, operand = make_noise((20, 3), device, F64), make_noise(shape, device, F64, seed=1)
    (result,) = backend.apply_elementwise(multiply_and_add, operand, x, operand)
    assert_close(result, operand * x + operand)
