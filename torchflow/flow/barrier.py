"""The Newton step of a primal-dual logarithmic barrier on each edge, as elementwise formulas.

An edge's flow has the slacks s⁺ and s⁻ to its upper and lower bound, with dual variables z⁺ and
z⁻. A step linearizes z± s± = μ± and z⁺ - z⁻ = slope, which is the difference of the potentials
minus the edge's cost. Eliminating z± leaves Ohm's law, so each step is an electrical flow.
"""

from torch import Tensor


def linearize_barrier(
    s_plus: Tensor,
    s_minus: Tensor,
    z_plus: Tensor,
    z_minus: Tensor,
    mu_plus: Tensor,
    mu_minus: Tensor,
    slope: Tensor,
    resistance: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return the conductance, in series with `resistance`, and the step at fixed potentials."""
    forward, backward = s_plus.reciprocal(), s_minus.reciprocal()
    conductance = resistance.addcmul(z_plus, forward).addcmul_(z_minus, backward).reciprocal_()
    force = slope.addcmul(mu_minus, backward).sub_(forward.mul_(mu_plus))
    return conductance, force.mul_(conductance)


def compute_newton_duals(
    s_plus: Tensor,
    s_minus: Tensor,
    z_plus: Tensor,
    z_minus: Tensor,
    mu_plus: Tensor,
    mu_minus: Tensor,
    step: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return z⁺ and z⁻ after the full `step` of the flow. They may be negative."""
    plus, minus = mu_plus.addcmul(z_plus, step), mu_minus.addcmul(z_minus, -step)
    return plus.div_(s_plus), minus.div_(s_minus)


def compute_duality_gap(s_plus: Tensor, s_minus: Tensor, z_plus: Tensor, z_minus: Tensor) -> Tensor:
    """Return z⁺s⁺ + z⁻s⁻."""
    return (s_plus * z_plus).addcmul_(s_minus, z_minus)


def compute_boundary_ratio(step: Tensor, s_plus: Tensor, s_minus: Tensor) -> Tensor:
    """Return the fraction of its slack that `step` uses. Its inverse is the longest step length."""
    return (step / s_plus).maximum(-step / s_minus)
