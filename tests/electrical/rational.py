"""Electrical quantities in exact rational arithmetic, computed without the library."""

from fractions import Fraction
from functools import cached_property
from itertools import combinations


def invert_matrix(matrix):
    """Invert a positive definite matrix by Gauss-Jordan elimination."""
    size = len(matrix)
    rows = [[*row, *(Fraction(i == j) for j in range(size))] for i, row in enumerate(matrix)]
    for i in range(size):
        rows[i] = [value / rows[i][i] for value in rows[i]]
        for j in range(size):
            if j != i and (factor := rows[j][i]):
                rows[j] = [a - factor * b for a, b in zip(rows[j], rows[i], strict=True)]
    return [row[size:] for row in rows]


def multiply(matrix, vector):
    return [sum(a * Fraction(b) for a, b in zip(row, vector, strict=True)) for row in matrix]


class RationalGraph:
    """A connected graph with (u, v, weight) `edges`. Each float is taken at its exact value."""

    def __init__(self, size, edges):
        self.nodes, self.edges = range(size), [(u, v, Fraction(w)) for u, v, w in edges]
        self.laplacian = [[Fraction(0)] * size for _ in self.nodes]
        for u, v, weight in self.edges:
            for i, j, sign in ((u, u, 1), (v, v, 1), (u, v, -1), (v, u, -1)):
                self.laplacian[i][j] += sign * weight

    @cached_property
    def pseudoinverse(self):
        mean = Fraction(1, len(self.nodes))
        inverse = invert_matrix([[value + mean for value in row] for row in self.laplacian])
        return [[value - mean for value in row] for row in inverse]

    def solve(self, b, shift=()):
        if not any(shift):
            return multiply(self.pseudoinverse, b)
        matrix = [list(row) for row in self.laplacian]
        for node in self.nodes:
            matrix[node][node] += Fraction(shift[node])
        return multiply(invert_matrix(matrix), b)

    def solve_harmonic(self, boundary):
        free, rows = [node for node in self.nodes if node not in boundary], self.laplacian
        b = [-sum(rows[i][j] * Fraction(value) for j, value in boundary.items()) for i in free]
        x = multiply(invert_matrix([[rows[i][j] for j in free] for i in free]), b)
        values = boundary | dict(zip(free, x, strict=True))
        return [values[node] for node in self.nodes]

    def compute_flow(self, potential):
        return [weight * (potential[u] - potential[v]) for u, v, weight in self.edges]

    def compute_throughput(self, flow, demand):
        total = [abs(Fraction(value)) for value in demand]
        for (u, v, _), current in zip(self.edges, flow, strict=True):
            total[u] += abs(current)
            total[v] += abs(current)
        return [value / 2 for value in total]

    def compute_resistance(self, u, v):
        inverse = self.pseudoinverse
        return inverse[u][u] + inverse[v][v] - 2 * inverse[u][v]

    def compute_farness(self):
        return [sum(self.compute_resistance(u, v) for v in self.nodes) for u in self.nodes]

    def compute_edge_betweenness(self):
        flows = [self.compute_flow(row) for row in self.pseudoinverse]
        pairs = list(combinations(flows, 2))
        return [sum(abs(s[edge] - t[edge]) for s, t in pairs) for edge in range(len(self.edges))]

    def compute_betweenness(self):
        others = len(self.nodes) - 1
        total = self.compute_throughput(self.compute_edge_betweenness(), [0] * len(self.nodes))
        return [value - Fraction(others, 2) for value in total]
