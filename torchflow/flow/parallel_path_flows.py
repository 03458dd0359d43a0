"""The path decomposition of a multicommodity flow, with all pairs updated at once on any device.

Each step multiplies a path's flow by its length to the power -1 / beta, and rescales each pair to
its demand. A link's log-weight is beta times its congestion, so that step size is stable for any
capacities and demands. Nesterov's momentum acts on the logarithms of the flows.
"""

import math
import sys

import torch
from torch import Tensor

from torchflow.errors import InputError
from torchflow.flow.path_flows import LinkWeights, compute_entry_nodes
from torchflow.flow.path_trees import PathTrees
from torchflow.kernels import BoundKernel, Csr, chain_kernels, select_backend

STEP_FACTOR = 8  # times √beta: the steps between two searches
STEPS_PER_REPLAY = 4
FRICTION = 5  # over the number of steps: the fraction of its velocity that a path loses in each
NEW_PATH_FRACTION = 0.3  # of the demand, times the relative length that the new path saves
# A path is dropped if both of these are larger than its values.
MIN_PATH_FRACTION = 0.3  # times the tolerance: its flow over the largest of its pair
MIN_LOG_WEIGHT = 0.03  # the sum of its flow's contributions to the links' log-weights
MAX_PATH_ARCS = 2**31 - 1  # offsets are int32
MAX_EXPONENT = 30.0
TINY = sys.float_info.min  # makes the quotient of two zero lengths 1


class ParallelPathFlows:
    """`PathFlows` in tensor operations. New paths come from the last `compute_distances`."""

    def __init__(
        self,
        edges: Tensor,
        num_nodes: int,
        pairs: Tensor,
        demands: Tensor,
        zones: Tensor | None,
        *,
        directed: bool,
    ) -> None:
        tail, head, sinks = edges.T.flatten(), edges.flip(0).T.flatten(), pairs[1]
        if zones is not None:
            entry = compute_entry_nodes(zones)
            head, sinks = entry[head], entry[sinks]
            num_nodes += int(zones.sum())
        sources, self._column = pairs[0].unique(return_inverse=True)
        self.demands, self._sinks, self._shift = demands, sinks, int(not directed)
        self._flow_shape, self._num_links = (edges.shape[1], len(sources)), len(tail) >> self._shift
        self._backend = select_backend(edges.device, STEP_FACTOR * len(tail) * len(sources))
        self._trees = PathTrees(tail, head, num_nodes, sources, self._backend)
        self._set_paths(sinks[:0], demands[:0], sinks[:0], sinks[:0].int())

    def compute_distances(self, length: Tensor) -> Tensor:
        """Return each pair's distance under the links' lengths."""
        arc_length = length[:, None].expand(-1, 1 + self._shift).flatten()
        self._length = length
        self._distance = self._trees.compute_distances(arc_length, self._sinks, self._column)
        return self._distance

    def route_on_shortest_paths(self, length: Tensor) -> None:
        """Put each demand on a shortest path, whose length must be finite."""
        self.compute_distances(length)
        pair = torch.arange(len(self.demands), device=length.device)
        arc_counts, arcs = self._trees.trace_paths(self._sinks, self._column)
        self._set_paths(pair, self.demands.clone(), arc_counts, arcs)

    def reroute_demands(self, weights: LinkWeights, tolerance: float) -> None:
        """Give a shortest path to each pair that lacks one within `tolerance`, and equalize."""
        pair, amount, matrix = self._pair, self._amount, self._path_links
        largest = torch.zeros_like(self.demands).scatter_reduce_(0, pair, amount, "amax")
        is_kept = amount > MIN_PATH_FRACTION * tolerance * largest[pair]
        is_kept |= amount * self._compute_product(matrix, weights.rate) > MIN_LOG_WEIGHT
        length = self._compute_product(matrix, self._length).where(is_kept, math.inf)
        shortest = torch.full_like(largest, math.inf).scatter_reduce_(0, pair, length, "amin")
        saving = (shortest + TINY) / (self._distance + TINY) - 1
        kept, new_pair = is_kept.nonzero()[:, 0], (saving > tolerance).nonzero()[:, 0]
        arc_counts, arcs = self._trees.trace_paths(self._sinks[new_pair], self._column[new_pair])
        new_amount = (NEW_PATH_FRACTION * self.demands * saving.clamp(max=1))[new_pair]
        new_amount = _limit_amounts(self._create_matrix(arc_counts, arcs), new_amount, weights)
        self._set_paths(
            torch.cat((pair[kept], new_pair)),
            torch.cat((amount[kept], new_amount)),
            torch.cat((matrix.indptr.diff()[kept], arc_counts)),
            torch.cat((self._arcs[is_kept[matrix.rows]], arcs)),
        )
        self._equalize_lengths(weights)

    def compute_loads(self) -> Tensor:
        """Return the total flow on each link."""
        return self._compute_product(self._link_paths, self._amount)

    def compute_flows(self) -> Tensor:
        """Return the (m, sources) flows along the edges."""
        path, arcs = self._path_links.rows, self._arcs.long()
        index = (arcs >> 1) * self._flow_shape[1] + self._column[self._pair][path]
        flow = self._amount.new_zeros(math.prod(self._flow_shape))
        flow.index_add_(0, index, self._amount[path] * (1 - 2 * (arcs & 1)))
        return flow.view(self._flow_shape)

    def _equalize_lengths(self, weights: LinkWeights) -> None:
        """Take the steps of one round. They end with amounts that sum to each pair's demand."""
        pair, amount, bind_formula = self._pair, self._amount, self._backend.bind_elementwise
        replay_count = math.ceil(STEP_FACTOR * math.sqrt(weights.beta) / STEPS_PER_REPLAY)
        scalars = [weights.beta, weights.floor, 1 - FRICTION / (replay_count * STEPS_PER_REPLAY)]
        beta, floor, momentum = amount.new_tensor(scalars)[:, None]
        demand, distance = self.demands[pair], self._distance[pair]
        share, pair_total = amount / demand, torch.empty_like(self.demands)
        state = share.log(), torch.zeros_like(share)
        total, path_length = torch.empty_like(share), torch.empty_like(share)
        load, length = torch.empty_like(weights.rate), torch.empty_like(weights.rate)
        rescale = chain_kernels(
            [
                self._bind_product(self._pair_paths, share, pair_total),
                lambda: torch.index_select(pair_total, 0, pair, out=total),
                bind_formula(_rescale_shares, (share, total, demand), (amount,)),
            ]
        )
        link_inputs = load, weights.rate, weights.inverse_capacity, beta, floor
        path_inputs = *state, path_length, distance, beta, momentum
        step = [
            self._bind_product(self._link_paths, amount, load),
            bind_formula(_compute_link_lengths, link_inputs, (length,)),
            self._bind_product(self._path_links, length, path_length),
            bind_formula(_update_shares, path_inputs, (*state, share)),
            rescale,
        ]
        rescale()
        replay = self._backend.capture_graph(chain_kernels(step * STEPS_PER_REPLAY), pair.device)
        for _ in range(replay_count):
            replay()

    def _set_paths(self, pair: Tensor, amount: Tensor, arc_counts: Tensor, arcs: Tensor) -> None:
        """Store the paths, and the 0-1 matrices between paths and links and from paths to pairs."""
        self._pair, self._amount, self._arcs = pair, amount, arcs
        self._path_links = matrix = self._create_matrix(arc_counts, arcs)
        links = self._backend.group_items(matrix.indices, self._num_links)
        pairs = self._backend.group_items(pair, len(self.demands))
        ones, path_count = matrix.values, len(pair)
        self._link_paths = Csr(links.indptr, matrix.rows[links.members].int(), ones, path_count)
        self._pair_paths = Csr(pairs.indptr, pairs.members, ones[:path_count], path_count)

    def _create_matrix(self, arc_counts: Tensor, arcs: Tensor) -> Csr:
        if len(arcs) > MAX_PATH_ARCS:
            raise InputError(
                f"the paths of the {len(self.demands)} pairs of sources and sinks have more than "
                f"{MAX_PATH_ARCS} arcs; merge nearby sinks"
            )
        indptr = torch.nn.functional.pad(arc_counts.cumsum(0, dtype=torch.int32), (1, 0))
        return Csr(indptr, arcs >> self._shift, self.demands.new_ones(len(arcs)), self._num_links)

    def _bind_product(self, matrix: Csr, x: Tensor, out: Tensor) -> BoundKernel:
        return self._backend.bind_spmm(matrix, x[:, None], out[:, None])

    def _compute_product(self, matrix: Csr, x: Tensor) -> Tensor:
        out = x.new_empty(matrix.num_rows)
        self._bind_product(matrix, x, out)()
        return out


def _limit_amounts(paths: Csr, amount: Tensor, weights: LinkWeights) -> Tensor:
    """Reduce the `amount` of new `paths` until no link's length grows by much more than e times."""
    log_weight, rate, _, floor, _ = weights
    increase = torch.zeros_like(rate).index_add_(0, paths.indices, amount[paths.rows]) * rate
    excess = increase / (1 + (log_weight.exp() + floor).log() - log_weight)
    divisor = torch.ones_like(amount).scatter_reduce_(0, paths.rows, excess[paths.indices], "amax")
    return amount / divisor


def _rescale_shares(share: Tensor, total: Tensor, demand: Tensor) -> tuple[Tensor]:
    return (share / total * demand,)


def _compute_link_lengths(
    load: Tensor, rate: Tensor, inverse_capacity: Tensor, beta: Tensor, floor: Tensor
) -> tuple[Tensor]:
    return (((load * rate - beta).clamp_max(MAX_EXPONENT).exp() + floor) * inverse_capacity,)


def _update_shares(
    log_share: Tensor,
    velocity: Tensor,
    length: Tensor,
    distance: Tensor,
    beta: Tensor,
    momentum: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the next `log_share` and `velocity`, and the extrapolated share."""
    gradient = ((length + TINY) / (distance + TINY)).log()
    gradient = gradient.clamp_min(-MAX_EXPONENT).clamp_max(MAX_EXPONENT)
    velocity = momentum * velocity - gradient / beta
    log_share = log_share + velocity
    return log_share, velocity, (log_share + momentum * velocity).exp()
