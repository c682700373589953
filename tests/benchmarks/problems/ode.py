"""The pair of equations behind both the SIR epidemic and Lotka-Volterra."""

import numba
import numpy as np

_STEPS = 16


@numba.njit(cache=True)
def _slopes(u, v, rates):
    return u * (rates[0] - rates[1] * v), v * (rates[3] * u - rates[2])


@numba.njit(cache=True)
def mass_action(rates, start, duration):
    """Solve u' = u (a - b v), v' = v (d u - c) for `rates` (a, b, c, d), by classical Runge-Kutta.

    Returns (u, v) at the times 0, 1, ..., `duration`. The arguments may be complex.
    """
    states, h = np.empty((duration + 1, 2), start.dtype), 1 / _STEPS
    states[0] = start
    for time in range(duration):
        u, v = states[time]
        for _ in range(_STEPS):
            k1 = _slopes(u, v, rates)
            k2 = _slopes(u + h * k1[0] / 2, v + h * k1[1] / 2, rates)
            k3 = _slopes(u + h * k2[0] / 2, v + h * k2[1] / 2, rates)
            k4 = _slopes(u + h * k3[0], v + h * k3[1], rates)
            u += h * (k1[0] + 2 * (k2[0] + k3[0]) + k4[0]) / 6
            v += h * (k1[1] + 2 * (k2[1] + k3[1]) + k4[1]) / 6
        states[time + 1] = u, v
    return states
