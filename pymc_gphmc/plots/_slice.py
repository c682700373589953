"""Plot a two-dimensional slice through the surrogate."""

from itertools import compress
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, LogNorm
from scipy.special import softmax

from pymc_gphmc.api.surrogate import Surrogate
from pymc_gphmc.common.arithmetic import sampler_arithmetic
from pymc_gphmc.common.types import Array, Seed
from pymc_gphmc.mcmc.hamiltonian import Dynamics, launch, rotation
from pymc_gphmc.mcmc.population import Population
from pymc_gphmc.mcmc.target import Target
from pymc_gphmc.model.coords import variable_labels
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.plots._canvas import (
    CALLS,
    FAILURES,
    ORANGE,
    axes_for,
    element_names,
    padded_range,
    shown_calls,
)
from pymc_gphmc.state.exploration import Exploration

_RESOLUTION = 72  # grid points along each axis
_CONTOUR_LEVELS = [0, 0.5, 1, 2, 4, 8, 16]  # nats below the slice's highest log density
# The colours are pale so that the markers on top of them stay visible.
_PALE_PURPLES = ListedColormap(colormaps["Purples"](np.linspace(0, 0.7, 128)))
_SUBSTEPS = 8  # per step of a chain, whose own steps are too long to draw a smooth curve


class _Plane:
    """A grid of positions (n, n, D) that vary in two coordinates, and dynamics that stay in it."""

    def __init__(self, population: Population, columns: list[int]) -> None:
        """Lay the plane through the best draw, as wide as the posterior is within that plane."""
        self.columns = columns
        draws = population.draws.position
        dynamics = population.dynamics
        centre = draws[population.draws.logp.argmax()]
        covariance = dynamics.dense_factor @ dynamics.dense_factor.T
        sd = np.sqrt(np.diag(covariance))
        precision = np.linalg.inv(covariance + np.diag(sd == 0))
        factor = np.zeros((len(centre), 2))
        factor[columns] = np.linalg.cholesky(np.linalg.inv(precision[np.ix_(columns, columns)]))
        narrowing = np.linalg.norm(factor[columns], axis=1) / sd[columns]
        offsets = np.quantile(draws - centre, [0.002, 0.998], axis=0)[:, columns] * narrowing
        ticks = [
            np.linspace(*padded_range(x, 0.3), _RESOLUTION) for x in (centre[columns] + offsets).T
        ]
        self.grid = np.tile(centre, (_RESOLUTION, _RESOLUTION, 1))
        self.grid[..., columns] = np.stack(np.meshgrid(*ticks), axis=-1)
        step_size = min(dynamics.step_size, 1.0) / _SUBSTEPS
        self.dynamics = Dynamics(factor, step_size, round(np.pi / 2 / step_size))

    def project(self, positions: Array) -> Array:
        """Return the plane's two coordinates (2, ...) of `positions` (..., D)."""
        return np.moveaxis(positions[..., self.columns], -1, 0)


def landscape(
    surrogate: Surrogate,
    x: str | None = None,
    y: str | None = None,
    *,
    mode: int = 0,
    n_trajectories: int = 6,
    random_seed: Seed = 0,
    axes: Any = None,
) -> Array:
    """Plot a slice of the surrogate's energy with HMC trajectories, beside its uncertainty.

    The energy, mu, is minus the surrogate's log density, and the uncertainty, sigma, is the
    emulator's standard deviation for it. The slice passes through the best draw of one mode, on
    PyMC's unconstrained scale. The trajectories stay in the slice, and the calls are projected onto
    it.

    Parameters
    ----------
    surrogate : Surrogate
    x, y : str, optional
        Continuous scalars, as ``"beta"``, ``"k[sand]"`` or ``"k[0]"``. By default the first two.
    mode : int
        Which of the modes to slice, counting from 0.
    n_trajectories : int
    random_seed : int or numpy.random.Generator, optional
    axes : pair of matplotlib.axes.Axes, optional

    Returns
    -------
    ndarray of matplotlib.axes.Axes, of shape (2,)
    """
    exploration = surrogate.exploration
    if mode not in range(surrogate.n_modes):
        raise ValueError(f"mode must be from 0 to {surrogate.n_modes - 1}, not {mode!r}.")
    columns, labels = _coordinates(exploration.factorisation, x, y)
    left, right = pair = axes_for(axes, (2,), (10, 4))
    plane = _Plane(exploration.q.modes[mode], columns)
    target = exploration.q.density.target
    calls, is_failed = shown_calls(surrogate)
    with sampler_arithmetic():
        logp = np.array([target.logp(row) for row in plane.grid])
        paths = _trajectories(plane, target, logp, n_trajectories, random_seed)
        sigma = _sigma(exploration, plane.grid)
    _draw_energy(left, plane, logp.max() - logp, paths)
    _draw_sigma(right, plane, sigma, calls.positions, is_failed)
    for ax in pair:
        xs, ys = plane.project(plane.grid)
        ax.set(xlim=padded_range(xs, 0), ylim=padded_range(ys, 0))
        ax.set_xlabel(labels[0], parse_math=False)
        ax.set_ylabel(labels[1], parse_math=False)
    return pair


def _coordinates(
    factorisation: Factorisation, x: str | None, y: str | None
) -> tuple[list[int], list[str]]:
    """Return the two columns of a position that `x` and `y` name, and their labels."""
    rv_names = {value.name: rv.name for value, rv in factorisation.model.values_to_rvs.items()}
    labels = []
    names = []
    positions = []
    for value, shape in zip(factorisation.layout.names, factorisation.layout.shapes, strict=True):
        elements = variable_labels(factorisation.model, rv_names[value], shape)
        positions += element_names(rv_names[value], shape)
        names += elements
        labels += [e if value == rv_names[value] else f"{e}, unconstrained" for e in elements]
    choices = list(compress(names, factorisation.layout.continuous))
    aliases = dict(zip(positions, names, strict=True))
    x, y = (aliases.get(each, each) if each and each not in names else each for each in (x, y))
    defaults = (name for name in choices if name not in (x, y))
    x = x or next(defaults, None)
    y = y or next(defaults, None)
    if x == y or x not in choices or y not in choices:
        raise ValueError(
            f"A slice needs two different continuous scalars, not {x!r} and {y!r}. "
            f"The model has {', '.join(choices)}."
        )
    columns = [names.index(x), names.index(y)]
    return columns, [labels[column] for column in columns]


def _trajectories(plane: _Plane, target: Target, logp: Array, n: int, seed: Seed) -> Array:
    """Return HMC paths (step, n, D), from grid points drawn in proportion to their density."""
    rng = np.random.default_rng(seed)
    dynamics = plane.dynamics
    if not n:
        return plane.grid[:1, :0]
    starts = rng.choice(np.concatenate(plane.grid), n, p=softmax(logp.ravel()))
    phases = [launch(target.at(starts), dynamics, rng)[0]]
    for _ in range(dynamics.n_steps):
        phases.append(rotation(phases[-1], target.density, dynamics.factor, dynamics.step_size))
    return np.array([phase.position for phase in phases])


def _sigma(exploration: Exploration, grid: Array) -> Array:
    """Return the emulator's standard deviation for the log density at each point of the grid."""
    emulator = exploration.q_with_variance().density.emulator
    return np.array(
        [emulator.uncertainty(exploration.factorisation.before(row)[0]) for row in grid]
    )


def _draw_energy(ax: Axes, plane: _Plane, energy: Array, paths: Array) -> None:
    filled = ax.contourf(
        *plane.project(plane.grid),
        np.minimum(energy, 2 * _CONTOUR_LEVELS[-1]),
        _CONTOUR_LEVELS,
        colors=colormaps["Blues"](np.linspace(0.9, 0, len(_CONTOUR_LEVELS))),
        extend="max",
    )
    ax.figure.colorbar(filled, ax=ax, label="nats above the lowest", format="%g")
    for line in ax.plot(*plane.project(paths), color=ORANGE, linewidth=1.5)[:1]:
        line.set_label("trajectory")
        x, y = plane.project(paths[-1])
        ax.scatter(x, y, s=24, c=ORANGE, edgecolors="k", zorder=3, label="its end")
        ax.legend(loc="upper center", ncols=2, fontsize="small")
    ax.set_title(r"Energy $\mu$", size="medium")


def _draw_sigma(ax: Axes, plane: _Plane, sigma: Array, positions: Array, is_failed: Array) -> None:
    mesh = ax.pcolormesh(
        *plane.project(plane.grid), np.maximum(sigma, 1e-12), cmap=_PALE_PURPLES, norm=LogNorm()
    )
    ax.figure.colorbar(mesh, ax=ax, label="nats")
    ax.scatter(*plane.project(positions[~is_failed]), label="training calls", **CALLS)
    if is_failed.any():
        ax.scatter(*plane.project(positions[is_failed]), label="failed calls", **FAILURES)
    ax.legend(loc="upper center", ncols=2, fontsize="small")
    ax.set_title(r"Uncertainty $\sigma$", size="medium")
