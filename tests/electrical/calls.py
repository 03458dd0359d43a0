"""A tiny call of each electrical function that `tests/calls.py` leaves out."""

import torchflow as tf
from tests.calls import call_on_road_graph, make_ramp
from torchflow.graph import generators


def bind_grid(call):
    return lambda device: call(generators.grid(5, 4, device=device))


CALLS = {
    "compute_resistance_matrix": bind_grid(tf.compute_resistance_matrix),
    "current_map": bind_grid(lambda g: tf.current_map(g, make_ramp(g))),
    "current_flow_betweenness": bind_grid(tf.current_flow_betweenness),
    "current_flow_closeness": bind_grid(tf.current_flow_closeness),
    "edge_current_flow_betweenness": bind_grid(tf.edge_current_flow_betweenness),
    "resistance_embedding": bind_grid(lambda g: tf.resistance_embedding(g, 2)),
    "resistance_shortcuts": bind_grid(lambda g: tf.resistance_shortcuts(g, 2)),
    "total_resistance": call_on_road_graph(
        lambda g: (tf.total_resistance(g, projections=1), tf.effective_resistance(g, projections=1))
    ),
}
