"""The exact minimum-cost flow solvers, as plain functions for `TieredFunction`."""
