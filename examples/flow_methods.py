"""The gap of each iterative max-flow method against its work, on a grid of random capacities.

Give a file name to draw the curves for a larger grid, which needs Matplotlib.
"""

import sys
from time import perf_counter

import torchflow
from torchflow.flow import Round
from torchflow.graph import generators

SIDE = 30 if sys.argv[1:] else 6
g = generators.grid(SIDE, SIDE, weights="integer")
source, sink = set(range(SIDE)), set(range(g.num_nodes - SIDE, g.num_nodes))
METHODS = {
    "electrical": {"method": "electrical", "eps": 1e-4},
    "mwu": {"method": "mwu", "eps": 0.003},
    "mwu, plain": {"method": "mwu", "eps": 0.003, "reduce_width": False},
    "paths": {"method": "paths", "eps": 0.03},
    "paths, plain": {"method": "paths", "eps": 0.03, "reduce_width": False},
}


def record_convergence(options: dict) -> list[tuple[int, float, float]]:
    """Return the round, the seconds and the gap, after each round."""
    points, start = [], perf_counter()

    def record_round(report: Round) -> None:
        points.append((report.step, perf_counter() - start, float(1 - report.lower / report.upper)))

    torchflow.max_flow(g, source, sink, callback=record_round, **options)
    return [point for point in points if point[0]]


curves = {name: record_convergence(options) for name, options in METHODS.items()}
for name, points in curves.items():
    print(f"{name:13} gap {points[-1][2]:.1e} after {points[-1][0]} rounds")

if sys.argv[1:]:
    from matplotlib.figure import Figure

    figure = Figure((8, 3), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    for name, options in METHODS.items():
        # Measured again, without the first call's imports.
        rounds, seconds, gaps = zip(*record_convergence(options), strict=True)
        left.loglog(rounds, gaps, label=name)
        right.loglog(seconds, gaps)
    left.set(xlabel="rounds: electrical flows or shortest paths", ylabel="gap", ylim=(1e-4, 1.3))
    right.set(xlabel="seconds")
    left.legend(frameon=False, loc="lower right")
    figure.savefig(sys.argv[1], dpi=90)
