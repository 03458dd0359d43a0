"""A weighted graph on checked float64 tensors, with differentiable products and solves."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from torchflow import kernels
from torchflow.electrical.adjoint import ProductFunction, SolveFunction
from torchflow.errors import ConvergenceError, InputError
from torchflow.graph import Graph
from torchflow.graph.batch import GraphBatch
from torchflow.kernels import Csr, Laplacian, Segments, SparsityPattern, matrix_polynomial
from torchflow.kernels.incidence import apply_incidence, apply_incidence_transpose
from torchflow.linalg.host_solver import HostSolver, select_host_method
from torchflow.linalg.refinement import Solution, solve_with_refinement
from torchflow.linalg.small_solver import SmallSolver
from torchflow.linalg.system import LaplacianSystem
from torchflow.progress import Callback, Progress
from torchflow.torch_compat import are_kernel_inputs, call_detached, is_autograd_active
from torchflow.validation import check_real, check_tolerance

type ShortPath = HostSolver | SmallSolver


@dataclass
class Setups:
    """The solvers of an operator. Operators with equal values may share them."""

    short_path: ShortPath | None = None  # for small graphs; an unproved solve uses `system`
    system: LaplacianSystem | None = None
    values: list[Tensor] | None = None  # the weights and shift of `short_path`, safe from updates


class LaplacianOperator:
    """A = L + diag(shift). `weight` is (m,) or (m, k), and `shift` (n,) or (n, k).

    With k columns, `graph` is the disjoint union of k copies. A *block* is a float64 matrix with a
    row for each of its nodes. Setup is lazy, and reuses the structure of a `previous` operator on
    the same graph.
    """

    graph: Graph  # of all the copies
    batch: GraphBatch

    def __init__(
        self,
        graph: Graph,
        weight: Tensor,
        shift: Tensor | None = None,
        previous: "LaplacianOperator | None" = None,
    ) -> None:
        weight = weight.double()
        shift = weight.new_zeros(graph.num_nodes) if shift is None else shift.double()
        self.batch = GraphBatch(graph, get_column_count(weight=weight, shift=shift))
        if previous is not None and previous.batch.num_columns == self.batch.num_columns:
            self.batch, graph = previous.batch, previous.graph
        elif self.batch.num_copies != 1:
            graph = Graph.from_edges(*self.batch.edges, num_nodes=self.batch.num_nodes)
        if self.batch.num_columns is not None:
            weight, shift = self.batch.stack(weight), self.batch.stack(shift)
        self.graph, self.edges, self.weight, self.shift = graph, graph.edges, weight, shift
        self.setups = Setups()

    @property
    def num_nodes(self) -> int:
        return self.graph.num_nodes

    @cached_property
    def pattern(self) -> SparsityPattern:
        def get_pattern(edges: Tensor) -> SparsityPattern:
            is_unwrapped = edges is self.edges  # unless `torch.func` has wrapped them
            graph = (
                self.graph if is_unwrapped else Graph.from_edges(*edges, num_nodes=self.num_nodes)
            )
            return graph.pattern

        return call_detached(get_pattern, self.edges)

    @property
    def system(self) -> LaplacianSystem:
        setups = self.setups
        if setups.system is None:
            values = setups.values or (self.weight, self.shift)
            setups.system = call_detached(partial(LaplacianSystem, self.pattern), *values)
        return setups.system

    def prepare_solver(self, num_columns: int = 1) -> ShortPath | LaplacianSystem:
        """Return the setup with which a solve of `num_columns` starts."""
        setups = self.setups
        is_new = num_columns and setups.system is None and setups.short_path is None
        if is_new and (created := self._create_short_path(num_columns)):
            setups.values = call_detached(_copy_tensors, self.weight, self.shift)
            setups.short_path = created
        short_path = setups.short_path
        if short_path and num_columns and short_path.can_solve(num_columns):
            return short_path
        if isinstance(short_path, HostSolver) and setups.system is None:
            self.system.record_solves(short_path.solve_count, 1e-8)
        return self.system

    def _create_short_path(self, num_columns: int) -> ShortPath | None:
        edges, weight, shift = self.edges, self.weight, self.shift
        if method := select_host_method(len(weight), self.num_nodes, num_columns, edges.device):
            return call_detached(partial(HostSolver.from_method, method), edges, weight, shift)
        return SmallSolver.from_batch(self.batch, weight, shift)

    @cached_property
    def adjacency(self) -> Csr:
        """The weights in CSR form, without loops and without gradients."""
        pattern, backend = self.pattern, self._select_backend()
        values = call_detached(
            lambda weight: backend.gather_values(weight, pattern.edge), self.weight
        )
        return pattern.with_values(values)

    @cached_property
    def components(self) -> Segments:
        if self.setups.system:
            return self.system.components
        adjacency, backend = self.adjacency, self._select_backend()
        return call_detached(lambda _: backend.label_components(adjacency), self.edges)

    @cached_property
    def matrix(self) -> Laplacian:
        """A in the kernels' format, without gradients."""
        return call_detached(partial(Laplacian, self.adjacency), self.shift)

    def with_values(self, weight: Tensor, shift: Tensor) -> "LaplacianOperator":
        """Return an operator on `graph` with other values, which only a solve requires >= 0."""
        other = LaplacianOperator(self.graph, weight, shift)
        other.pattern = self.pattern
        return other

    def compute_degrees(self) -> Tensor:
        """Return the diagonal of L."""
        if not is_autograd_active(self.weight):
            return self._select_backend().sum_rows(self.adjacency)
        (u, v), zeros = self.edges, torch.zeros_like(self.shift)
        weight = self.weight.masked_fill(u == v, 0)
        return zeros.index_add(0, u, weight).index_add(0, v, weight)

    def multiply(self, x: Tensor) -> Tensor:
        """Return Ax for the block `x`."""
        kernel = partial(matrix_polynomial.apply_laplacian, self.matrix)
        return ProductFunction.apply(x, self.weight, self.shift, self.edges, kernel)

    def solve(
        self,
        b: Tensor,
        rtol: float,
        callback: Callback | None = None,
        *,
        check_rounding: bool = True,
        x0: Tensor | None = None,
    ) -> Solution:
        """Solve for `b` of shape (n,) or (n, k). x has columns if `b` or the weights do."""
        num_columns = self.batch.num_columns
        if num_columns is not None:
            get_column_count(weight=b.new_empty(0, num_columns), b=b)
        block = self.to_block(b)
        if x0 is not None:
            shape = b.shape if num_columns is None else (len(b), num_columns)
            if x0.shape != shape:
                raise InputError(
                    f"x0 must have the shape of the solution, {tuple(shape)}, got {tuple(x0.shape)}"
                )
            x0 = call_detached(self.to_block, x0)

        def restore_shape(solution: Solution) -> Solution:
            x, residual = solution.x, solution.residual
            if num_columns is not None:
                residual = self._compute_copy_residuals(block, x)
                return replace(solution, x=self.batch.unstack(x[:, 0]), residual=residual)
            return solution if b.ndim == 2 else replace(solution, x=x[:, 0], residual=residual[0])

        try:
            solution = self.solve_block(block, rtol, callback, check_rounding=check_rounding, x0=x0)
        except ConvergenceError as error:
            error.best = restore_shape(error.best)
            raise
        return restore_shape(solution)

    def solve_block(
        self,
        b: Tensor,
        rtol: float,
        callback: Callback | None = None,
        *,
        check_rounding: bool = False,
        x0: Tensor | None = None,
    ) -> Solution:
        """Run `solve_with_refinement` on the block `b`, differentiably.

        Unlike in `solve`, `check_rounding` is False by default.
        """
        rtol = check_rtol(rtol)
        setup = self.prepare_solver(b.shape[1])

        def solve(block: Tensor, callback: Callback | None = None, **options: Any) -> Solution:
            if isinstance(setup, LaplacianSystem):
                system = setup
            elif solution := setup.solve_block(block, rtol, options.get("x0")):
                if callback:
                    callback(Progress(1, 1.0))
                return solution
            else:
                system = self.system
            return solve_with_refinement(
                system, block, rtol, callback, check_rounding=check_rounding, **options
            )

        if are_kernel_inputs(b, self.weight, self.shift):
            return solve(b.detach(), callback, x0=x0)
        forward_solutions: list[Solution] = []

        def kernel(block: Tensor) -> Tensor:  # the first call is the forward pass
            if not forward_solutions:
                guess = None if x0 is None else x0.repeat(1, block.shape[1] // max(1, x0.shape[1]))
                solution = solve(block, callback=callback, x0=guess)  # `vmap` widens the block
                forward_solutions.append(replace(solution, x=block.new_empty(0)))
                return solution.x
            if not math.isfinite(block.sum()):  # a loss scaler must see a gradient's overflow
                return torch.full_like(block, math.nan)
            return solve(block).x

        x = SolveFunction.apply(b, self._mask_weight_gradient(), self.shift, self.edges, kernel)
        return replace(forward_solutions[0], x=x)

    def _select_backend(self) -> kernels.Backend:
        return kernels.select_backend(self.edges.device, len(self.pattern.indices))

    def _mask_weight_gradient(self) -> Tensor:
        """Return the weights, with gradient 0 on zero weights that could carry no current."""
        if not is_autograd_active(self.weight) or self.weight.all():
            return self.weight
        is_grounded = self.sum_components(self.shift.detach()) > 0
        first, second = self.components.label[self.edges]
        return self.weight * ((first == second) | is_grounded[self.edges].all(0))

    def _compute_copy_residuals(self, b: Tensor, x: Tensor) -> Tensor:
        """Return the largest relative residual of any component in each copy."""
        x = x.detach()
        flow = self.weight.detach()[:, None] * apply_incidence(self.edges, x)
        product = apply_incidence_transpose(self.edges, flow, self.num_nodes)
        product = product.addcmul(self.shift.detach()[:, None], x)
        ratios = self.batch.unstack(self.compute_relative_residuals(b.detach(), product)[:, 0])
        return ratios.amax(0) if len(ratios) else ratios.sum(0)

    def compute_relative_residuals(self, b: Tensor, product: Tensor) -> Tensor:
        """Return |b - product| / |b| on each node's component, with the block `b` projected."""
        shift = self.shift.detach()[:, None]
        averaging = (self.sum_components(shift) == 0) / self.get_component_sizes()[:, None]
        for _ in range(2):  # a large mean leaves a rounding error
            b = b - averaging * self.sum_components(b)
        unit = self.sum_components(b.abs())
        squares = [self.sum_components((block / unit).square()) for block in (b - product, b)]
        return torch.where(unit > 0, squares[0] / squares[1], 0.0).sqrt()

    def sum_components(self, values: Tensor) -> Tensor:
        """Return for each node the sum of `values` over its component, possibly as a view."""
        return self.components.broadcast(self.components.sum(values))

    def get_component_sizes(self) -> Tensor:
        """Return the float64 size of each node's component, possibly as a view."""
        return self.components.broadcast(self.components.count_items().double())

    def create_zeros(self, size: int) -> Tensor:
        """Return zeros that depend on `weight`, so that a result without solves has a gradient."""
        return self.weight[:0].sum().expand(size)

    def to_block(self, values: Tensor) -> Tensor:
        """Return node or edge data as a block, in which copy j has the rows of column j."""
        if self.batch.num_columns is None:
            return as_block(values.double())
        return self.batch.stack(values.double())[:, None]

    def from_block(self, block: Tensor) -> Tensor:
        """Return the (n, k) node data of `block`. This inverts `to_block`."""
        return block if self.batch.num_columns is None else self.batch.unstack(block[:, 0])


def _copy_tensors(*tensors: Tensor) -> list[Tensor]:
    return [each.clone() for each in tensors]


def check_rtol(rtol: Any) -> float:
    """Return `rtol` as a float in [0, 1), where 0 asks for all that float64 allows."""
    return check_real(rtol, "rtol", 0, 1) and check_tolerance(rtol, "rtol")


def as_block(values: Tensor) -> Tensor:
    return values[:, None] if values.ndim == 1 else values


def get_column_count(**tensors: Tensor) -> int | None:
    """Return the common number of columns of the 2-D `tensors`, or None if there are none."""
    counts = {name: values.shape[1] for name, values in tensors.items() if values.ndim == 2}
    if len(set(counts.values())) > 1:
        shapes = " and ".join(f"{name}.shape[1]={count}" for name, count in counts.items())
        raise InputError(f"the numbers of columns differ: {shapes}; they must be equal")
    return next(iter(counts.values()), None)
