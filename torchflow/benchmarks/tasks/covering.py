"""Covering programs to a verified gap of 1%, against HiGHS and OR-Tools' PDLP."""

import gzip
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse

from torchflow import lp
from torchflow.benchmarks import PublicFile, Task, require_condition
from torchflow.benchmarks.families import FAMILIES
from torchflow.linalg.sparse_matrix import SparseMatrix
from torchflow.lp.best_solutions import BestSolutions
from torchflow.lp.program import CoveringProgram

GAP = 0.01
TOLERANCES = (1e-1, 3e-2, 1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 1e-5)
FILES = ["scp41.txt", "scpa1.txt", "scpd1.txt.gz", "scpcyc08.txt", "rail516.txt.gz"]

Program = tuple[sparse.csr_array, np.ndarray]  # A and c


def read_setcover(path: Path) -> Program:
    """An `scp*` file lists all costs and then the rows; a `rail*` file lists priced columns."""
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        numbers = map(int, file.read().split())
    m, n = next(numbers), next(numbers)
    by_column = path.name.startswith("rail")
    costs = [] if by_column else [next(numbers) for _ in range(n)]
    starts, members = [0], []
    for _ in range(n if by_column else m):
        if by_column:
            costs.append(next(numbers))
        members += [next(numbers) - 1 for _ in range(next(numbers))]
        starts.append(len(members))
    layout = sparse.csc_array if by_column else sparse.csr_array
    matrix = layout((np.ones(len(members)), members, starts), shape=(m, n))
    return matrix.tocsr(), np.array(costs, float)


def create_random_setcover(m: int, n: int, per_row: int, *, unit_costs: bool = False) -> Program:
    """Each row lies in about `per_row` random columns. Costs run from 1 to 100, as in Beasley's."""
    rng = np.random.default_rng(0)
    matrix = _create_incidence(
        np.repeat(np.arange(m), per_row), rng.integers(n, size=m * per_row), m, n
    )
    return matrix, np.ones(n) if unit_costs else rng.integers(1, 101, n).astype(float)


def create_crew_schedule(m: int, n: int) -> Program:
    """Like the `rail` files: each column chains 2 to 12 nearby trips, and costs 1 or 2."""
    rng = np.random.default_rng(0)
    trips = (rng.integers(m, size=(n, 1)) + rng.geometric(0.05, (n, 12)).cumsum(1)) % m
    used = np.arange(12) < rng.integers(2, 13, (n, 1))
    return _create_incidence(trips[used], used.nonzero()[0], m, n), 1.0 + (used.sum(1) > 4)


def create_dominating_set(side: int) -> Program:
    """Each cell of a square grid needs itself or one of its 8 neighbours; costs lie in [1, 10]."""
    path = sparse.diags_array([1.0] * 3, offsets=[-1, 0, 1], shape=(side, side))
    return sparse.kron(path, path).tocsr(), np.random.default_rng(0).uniform(1, 10, side**2)


def create_weighted_cover(m: int, n: int, per_row: int) -> Program:
    """Real entries and costs, log-normal, in columns whose popularity follows a power law."""
    rng = np.random.default_rng(0)
    columns = (n * rng.random(m * per_row) ** 2).astype(int)
    matrix = _create_incidence(np.repeat(np.arange(m), per_row), columns, m, n)
    matrix.data = rng.lognormal(size=matrix.nnz)
    return matrix, rng.lognormal(size=n) * np.sqrt(1 + matrix.sum(0))


def create_vertex_cover(entries: int) -> Program:
    """Each edge of a power-law graph needs one of its ends; costs lie in [1, 10]."""
    g = FAMILIES["power-law"](entries // 2)
    rows, columns = np.tile(np.arange(g.num_edges), 2), g.edges.numpy().ravel()
    costs = np.random.default_rng(0).uniform(1, 10, g.num_nodes)
    return _create_incidence(rows, columns, g.num_edges, g.num_nodes), costs


def _create_incidence(rows: np.ndarray, columns: np.ndarray, m: int, n: int) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape=(m, n)).sign()


class Answer(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    needs_repair: bool = True  # by torchflow's repair, which is not timed


def repair_answer(program: Program, answer: Answer) -> tuple[np.ndarray, np.ndarray]:
    A, c = program
    x, y, cost = (torch.tensor(v).nan_to_num().clamp_min(0)[:, None] for v in (*answer[:2], c))
    matrix = SparseMatrix.from_input(A)
    covering = CoveringProgram.from_arrays(matrix, matrix.T, torch.ones_like(y), cost)
    repaired = BestSolutions(covering, x, y)
    repaired.update()
    return repaired.cover[:, 0].numpy(), repaired.packing[:, 0].numpy()


def check_answer(program: Program, answer: Answer) -> dict[str, float]:
    A, c = program
    x, y = repair_answer(program, answer) if answer.needs_repair else answer[:2]
    require_condition(x.min() >= 0 and (A @ x >= 1 - 1e-12).all(), "x is infeasible")
    require_condition(y.min() >= 0 and (A.T @ y <= c * (1 + 1e-12)).all(), "y is infeasible")
    require_condition(y.sum() >= (1 - GAP) * (c @ x), "the gap exceeds 1%")
    return {"bound": y.sum(), "value": c @ x}


def create_by_entry_count(
    create_program: Callable[..., Program], per_row: int, columns_per_row: float, entries: int
) -> Program:
    rows = max(entries // (per_row - 1), 3)
    return create_program(rows, round(rows * columns_per_row), per_row)


to_one_percent = Task(
    "min c·x with Ax ≥ 1, from a SciPy matrix to feasible x and y within 1% of each other.",
    inputs={
        "random": partial(create_by_entry_count, create_random_setcover, 101, 10),
        "unit-costs": partial(
            create_by_entry_count, partial(create_random_setcover, unit_costs=True), 21, 1
        ),
        "weighted": partial(create_by_entry_count, create_weighted_cover, 21, 2),
        "crews": lambda entries: create_crew_schedule(entries // 500 + 1, entries * 3 // 20),
        "grid": lambda entries: create_dominating_set(math.isqrt(entries // 9) + 2),
        "vertex-cover": create_vertex_cover,
    },
    size=lambda program: program[0].nnz,
    check=check_answer,
    timeout=3,
    covers=["covering_lp", "packing_lp"],
)


@to_one_percent.register("torchflow")
def run_torchflow(program: Program, device: str, method: str = "auto") -> Answer:
    A, c = program
    result = lp.covering_lp(A, 1, torch.tensor(c, device=device), eps=GAP, method=method)
    return Answer(result.x.numpy(force=True), result.y.numpy(force=True), needs_repair=False)


@to_one_percent.register("torchflow, dual")
def solve_dual(program: Program, device: str) -> Answer:
    A, c = program
    result = lp.packing_lp(A.T, torch.tensor(c, device=device), 1, eps=GAP)
    return Answer(result.y.numpy(force=True), result.x.numpy(force=True), needs_repair=False)


@to_one_percent.register("PDLP", package="ortools", tolerances=TOLERANCES)
def solve_pdlp(program: Program, tolerance: float = 0.1) -> Answer:
    from ortools.pdlp import solvers_pb2
    from ortools.pdlp.python import pdlp

    (A, c), model = program, pdlp.QuadraticProgram()
    m, n = A.shape
    model.objective_vector, model.constraint_matrix = c, sparse.csc_matrix(A)
    model.constraint_lower_bounds, model.constraint_upper_bounds = np.ones(m), np.full(m, np.inf)
    model.variable_lower_bounds, model.variable_upper_bounds = np.zeros(n), np.full(n, np.inf)
    options = solvers_pb2.PrimalDualHybridGradientParams(num_threads=torch.get_num_threads())
    criteria = options.termination_criteria.simple_optimality_criteria
    criteria.eps_optimal_absolute = criteria.eps_optimal_relative = tolerance
    result = pdlp.primal_dual_hybrid_gradient(model, options)
    return Answer(result.primal_solution, result.dual_solution)


def solve_highs(solver: str, program: Program, tolerance: float = 0.1) -> Answer:
    import highspy

    (A, c), model = program, highspy.Highs()
    m, n = A.shape
    options = {"output_flag": False, "solver": solver, "threads": torch.get_num_threads()}
    options |= {"run_crossover": "off", "presolve": "off"}  # presolve only slows these programs
    if solver != "simplex":
        options["kkt_tolerance"] = tolerance
    for name, value in options.items():
        if model.setOptionValue(name, value) != highspy.HighsStatus.kOk:
            raise RuntimeError(f"this HiGHS does not take {name}={value}")
    model.addCols(n, c, np.zeros(n), np.full(n, np.inf), 0, [], [], [])
    model.addRows(m, np.ones(m), np.full(m, np.inf), A.nnz, A.indptr, A.indices, A.data)
    model.run()
    solution = model.getSolution()
    return Answer(np.array(solution.col_value), np.array(solution.row_dual))


for solver in ("hipdlp", "pdlp", "ipm", "simplex"):
    tolerances = () if solver == "simplex" else TOLERANCES
    register = to_one_percent.register(f"HiGHS {solver}", package="highspy", tolerances=tolerances)
    register(partial(solve_highs, solver))


or_library = replace(
    to_one_percent,
    summary="The same on small programs, with the multiplicative method too.",
    inputs={
        "random": to_one_percent.inputs["random"],
        **{name.partition(".")[0]: PublicFile(f"setcover/{name}", read_setcover) for name in FILES},
    },
    edges=[10_000],
    implementations=dict(to_one_percent.implementations),
)
or_library.register("torchflow mwu")(partial(run_torchflow, method="mwu"))


def check_integer_cover(program: Program, x: np.ndarray) -> dict[str, float]:
    A, c = program
    require_condition(
        x.dtype.kind == "i" and x.min() >= 0 and (A @ x >= 1).all(), "x is not an integer cover"
    )
    return {"cost": c @ x}


rounding = Task(
    "An integer set cover: the linear program to 1%, and then its deterministic rounding.",
    inputs={name: to_one_percent.inputs[name] for name in ("random", "crews", "grid")},
    size=to_one_percent.size,
    check=check_integer_cover,
    covers=["round_cover"],
)


@rounding.register("torchflow")
def solve_and_round(program: Program, device: str) -> np.ndarray:
    A, c = program[0], torch.tensor(program[1], device=device)
    return lp.round_cover(A, 1, c, lp.covering_lp(A, 1, c).x).x.numpy(force=True)
