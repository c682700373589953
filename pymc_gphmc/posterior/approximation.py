"""The surrogate posterior, as a density and walkers in each of its separate modes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.special import logsumexp, softmax

from pymc_gphmc._algebra import own_algebra
from pymc_gphmc._types import Array
from pymc_gphmc.mcmc.hamiltonian import hmc_step
from pymc_gphmc.mcmc.mixture import Mixture
from pymc_gphmc.mcmc.population import Population
from pymc_gphmc.mcmc.target import Target, one_region
from pymc_gphmc.posterior.density import SurrogateDensity
from pymc_gphmc.simulator.runs import Runs

_NEGLIGIBLE_SHARE = 1e-6
_CROSSING = 0.005
_SEPARATION = 3.5  # in standard deviations; the two halves of one normal are 2.7 apart


@dataclass(frozen=True)
class Regions:
    """A partition of positions, by which component of `mixture` is densest there."""

    mixture: Mixture
    columns: Array

    @classmethod
    def around(cls, modes: Sequence[Population]) -> "Regions":
        parts = [Mixture.single(mode.mean, mode.factor) for mode in modes]
        return cls(Mixture.of(parts, np.ones(len(parts))), modes[0].joint)

    def __call__(self, positions: Array) -> Array:
        return self.mixture.joint_logpdf(positions[:, self.columns]).argmax(axis=0)


@dataclass(frozen=True)
class Approximation:
    """q, the walkers in each of its modes, and each mode's share of the mass, largest first."""

    density: SurrogateDensity
    modes: Sequence[Population]
    shares: Array

    @classmethod
    @own_algebra()
    def settled(
        cls,
        density: SurrogateDensity,
        modes: Sequence[Population],
        rng: np.random.Generator,
        *,
        is_trusted: bool,
    ) -> "Approximation":
        """Move the walkers onto `density`, and keep one population for each of its modes."""
        start = cls(density, modes, np.ones(len(modes)))
        modes = [mode.settled(start.within(i), rng) for i, mode in enumerate(modes)]
        moved = cls(density, modes, start.shares).weighed(500, rng)
        kept = moved.merged(rng, is_trusted=is_trusted)
        if len(kept) < len(modes):
            return cls.settled(density, kept, rng, is_trusted=is_trusted)
        return cls(density, kept, np.sort(moved.shares)[::-1])

    @cached_property
    def regions(self) -> Callable[[Array], Array]:
        return Regions.around(self.modes) if len(self.modes) > 1 else one_region

    def thawed(self, runs: Runs) -> "Approximation":
        """With the emulator's uncertainties, given the runs that it was fitted to."""
        return replace(self, density=self.density.thawed(runs))

    def within(self, mode: int, target: Target | None = None) -> Target:
        """`target`, by default q, in one mode's region alone."""
        return (target or self.density.target).confined(self.regions, mode)

    @own_algebra()
    def polished(self, rng: np.random.Generator) -> "Approximation":
        """Fit the proposals closely and freeze the emulator, as neither will change again."""
        modes = [mode.polished(self.within(i), rng) for i, mode in enumerate(self.modes)]
        density = replace(self.density, emulator=self.density.emulator.frozen())
        return Approximation(density, modes, self.shares).weighed(4000, rng)

    def weighed(
        self, n_draws: int, rng: np.random.Generator, temperature: float = 1.0
    ) -> "Approximation":
        """Measure each mode's share of q ** (1 / `temperature`), by importance sampling."""
        if len(self.modes) == 1:
            return replace(self, shares=np.ones(1))
        log_masses = []
        for index, mode in enumerate(self.modes):
            starts = rng.choice(mode.draws.position, n_draws)
            target = self.within(index).tempered(temperature)
            log_weights = mode.proposal.candidates(starts, 1, target, rng).log_weight
            # One invented spike, which no walker has found, must not outweigh the other modes.
            cap = np.quantile(log_weights, 0.99, method="higher") + 3
            log_masses.append(logsumexp(np.minimum(log_weights, cap)))
        return replace(self, shares=softmax(np.maximum(log_masses, -1e300)))

    def pooled_draws(self, n: int, rng: np.random.Generator) -> Array:
        """Positions (n, D) from among the walkers' draws, each mode in proportion to its share."""
        pools = zip(self.modes, rng.multinomial(n, self.shares), strict=True)
        return np.concatenate([m.distinct(k, rng) for m, k in pools])

    def merged(self, rng: np.random.Generator, *, is_trusted: bool) -> list[Population]:
        """The modes, heaviest first, with each that is close to a heavier one pooled into it.

        A poor fit invents both bridges and mass, and a mode that is lost never comes back. So only
        one that `is_trusted` also pools those that are joined, and drops those with no mass.
        """
        crossings, kept, shares = self._crossings(rng), dict[int, Population](), self.shares.copy()
        is_joined = is_trusted & (np.minimum(crossings, crossings.T) > _CROSSING)
        for i in np.argsort(-shares):
            mode = self.modes[i]
            hosts = [
                j for j in kept if is_joined[i, j] or _distance(mode, self.modes[j]) <= _SEPARATION
            ]
            if hosts:
                shares[host := hosts[0]] += shares[i]
                kept[host] = kept[host].joined_by(
                    mode.draws, shares[i] / (shares[host] + 1e-300), rng
                )
            elif not (is_trusted and shares[i] < _NEGLIGIBLE_SHARE):
                kept[i] = mode
        return list(kept.values())

    def _crossings(self, rng: np.random.Generator) -> Array:
        """The share (c, c) of each mode's trajectories that end in each region, if let."""
        if len(self.modes) == 1:
            return np.ones((1, 1))
        target, counts = self.density.target, []
        for mode in self.modes:
            end, _ = hmc_step(target.at(mode.draws.position[-512:]), target, mode.dynamics, rng)
            counts.append(np.bincount(self.regions(end.position), minlength=len(self.modes)))
        return np.array(counts) / np.sum(counts, axis=1, keepdims=True)


@own_algebra()
def separate(walkers: Population, rng: np.random.Generator) -> list[Population]:
    """Divide walkers among the groups of their mixture's components that stand far apart."""
    if walkers.fitted is None:
        return [walkers]
    labels = walkers.mixture.joint_logpdf(walkers.draws.position[:, walkers.joint]).argmax(axis=0)
    found, counts = np.unique(labels, return_counts=True)
    found = found[counts > 2 * walkers.size + 2]
    if len(found) < 2:
        return [walkers]
    parts = [walkers.among(labels == label, rng) for label in found]
    is_near = [[_distance(a, b) < _SEPARATION for a in parts] for b in parts]
    n_groups, groups = connected_components(np.array(is_near))
    return [walkers.among(np.isin(labels, found[groups == i]), rng) for i in range(n_groups)]


def _distance(a: Population, b: Population) -> float:
    """The distance between two means, in pooled standard deviations."""
    pooled = np.c_[a.factor, b.factor] / np.sqrt(2)
    return float(np.linalg.norm(np.linalg.lstsq(pooled, a.mean - b.mean)[0]))
