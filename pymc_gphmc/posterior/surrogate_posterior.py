"""The surrogate posterior, as a density and walkers in each of its separate modes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.special import logsumexp, softmax

from pymc_gphmc.common.arithmetic import sampler_arithmetic
from pymc_gphmc.common.types import Array
from pymc_gphmc.mcmc.annealing import Ladder, TemperingPath, annealed_draws, needs_annealing
from pymc_gphmc.mcmc.convergence import Convergence
from pymc_gphmc.mcmc.hamiltonian import hmc_step
from pymc_gphmc.mcmc.kernel import TransitionKernel
from pymc_gphmc.mcmc.mixture import Mixture
from pymc_gphmc.mcmc.population import Population
from pymc_gphmc.mcmc.resampling import Proposal
from pymc_gphmc.mcmc.target import Target, one_region
from pymc_gphmc.posterior.surrogate_density import SurrogateDensity
from pymc_gphmc.runs.run import Runs

_NEGLIGIBLE_SHARE = 1e-6
_MAX_CANDIDATES = 32
_SHARE_BEYOND = 0.05  # the share of draws beyond q's own that counts; chance gives under 0.02
_CROSSING = 0.005  # the share of trajectories that must cross each way to join two modes
_SEPARATION = 3.5  # in standard deviations; the two halves of one normal are 2.7 apart


@dataclass(frozen=True)
class SurrogatePosterior:
    """The density q, the walkers in each of its modes, and each mode's share of the mass.

    The largest mode comes first. Once q is `finalised`, `convergence` says whether its `kernel`
    gives draws from it. If walkers cannot cross q itself, the draws come down a `ladder` from a
    tempered q.
    """

    density: SurrogateDensity
    modes: Sequence[Population]
    shares: Array
    convergence: Convergence | None = None
    ladder: Ladder | None = None

    @classmethod
    @sampler_arithmetic()
    def equilibrated(
        cls,
        density: SurrogateDensity,
        modes: Sequence[Population],
        rng: np.random.Generator,
        *,
        is_trusted: bool,
    ) -> "SurrogatePosterior":
        """Return the posterior with the walkers moved onto `density`, one population to a mode.

        Walkers are annealed only on a fit that `is_trusted`, since annealing would find any
        spurious mass in a poor one.
        """
        start = cls(density, modes, np.ones(len(modes)))
        modes = [mode.equilibrated(start.within(i), rng) for i, mode in enumerate(modes)]
        modes = [
            mode.restarted(annealed_draws(mode, start.path(i), rng), start.within(i), rng)
            if is_trusted and needs_annealing(mode)
            else mode
            for i, mode in enumerate(modes)
        ]
        moved = cls(density, modes, start.shares).with_shares(500, rng)
        kept = moved.merged(rng, is_trusted=is_trusted)
        if len(kept) < len(modes):
            return cls.equilibrated(density, kept, rng, is_trusted=is_trusted)
        return cls(density, kept, np.sort(moved.shares)[::-1])

    def regions(self, positions: Array) -> Array:
        """Return the index (B,) of each position's mode, which is that of the densest outline."""
        if len(self.modes) == 1:
            return one_region(positions)
        return self._outlines.joint_logpdf(positions[:, self.modes[0].joint]).argmax(axis=0)

    @cached_property
    def _outlines(self) -> Mixture:
        """A mixture with one component for each mode, from that mode's mean and covariance."""
        parts = [Mixture.single(mode.mean, mode.factor) for mode in self.modes]
        return Mixture.of(parts, np.ones(len(parts)))

    def moved(self, rng: np.random.Generator) -> "SurrogatePosterior":
        """Return a copy with new draws in each mode."""
        modes = [mode.adapted(self.within(i), 8, 1, rng) for i, mode in enumerate(self.modes)]
        return replace(self, modes=modes)

    def is_exceeded_by(self, draws: Array) -> bool:
        """Return whether many `draws` lie outside the range of q's own, in some coordinate.

        The answer is always False in many dimensions, where q's own draws are too few to tell.
        """
        own = np.concatenate([mode.draws.position for mode in self.modes])
        is_beyond = (draws < own.min(axis=0)) | (draws > own.max(axis=0))
        return self.modes[0].can_resample and bool(is_beyond.mean(axis=0).max() > _SHARE_BEYOND)

    @sampler_arithmetic()
    def with_walkers_at(self, draws: Array, rng: np.random.Generator) -> "SurrogatePosterior":
        """Return a copy in which each mode takes half its draws from the `draws` in its region."""
        state = self.density.target.at(draws)
        regions = self.regions(draws)
        modes = [
            mode.mixed_with(state.rows(regions == i), 0.5, rng) if i in regions else mode
            for i, mode in enumerate(self.modes)
        ]
        return replace(self, modes=modes)

    def with_variance(self, runs: Runs) -> "SurrogatePosterior":
        """Return a copy with the emulator's variance, given the runs that it was fitted to."""
        return replace(self, density=self.density.with_variance(runs))

    def within(self, mode: int, target: Target | None = None) -> Target:
        """Return `target`, by default q, confined to one mode's region."""
        return (target or self.density.target).confined(self.regions, mode)

    def path(self, mode: int) -> TemperingPath:
        """Return the tempering path from the prior to q, confined to one mode's region."""
        return lambda beta: self.within(mode, self.density.tempered(beta))

    @property
    def kernel(self) -> TransitionKernel:
        """Return the walkers' kernel on all of q, with the number of sweeps found to be enough."""
        n_sweeps = self.convergence.n_sweeps if self.convergence else 1
        if not (ladder := self.ladder):
            return self.kernel_at(1.0, self.modes, n_sweeps)
        tempered_kernel = self.kernel_at(ladder.beta, ladder.modes, n_sweeps)
        source = partial(ladder.draws, tempered_kernel, self.density.tempered)
        return replace(self.kernel_at(1.0, self.modes), source=source)

    def kernel_at(
        self, beta: float, modes: Sequence[Population], n_sweeps: int = 1
    ) -> TransitionKernel:
        """Return the kernel for walkers in these `modes` of q, tempered to `beta`."""
        mode = modes[0]
        proposal = None
        if mode.can_resample or len(modes) > 1:
            mixture = Mixture.of([each.mixture for each in modes], self.shares + 0.01)
            proposal = Proposal(mixture, mode.joint)
        return TransitionKernel(
            self.density.tempered(beta),
            [each.dynamics for each in modes],
            proposal,
            min(2 * mode.dynamics.n_steps, _MAX_CANDIDATES),  # at most a trajectory's cost
            np.flatnonzero(~mode.continuous),
            self.regions,
            n_sweeps,
        )

    @property
    def mixes(self) -> bool:
        """Return whether a move of the `kernel` leaves the walkers independent of their starts."""
        return self.has_converged or self.ladder is not None

    @property
    def has_converged(self) -> bool:
        """Return whether the walkers have passed their test of convergence."""
        return self.convergence is not None and self.convergence.has_passed

    def walkers(self, n: int, rng: np.random.Generator) -> Array:
        """Return positions (n, D) from the tested walkers or, before any test, from the modes."""
        walkers = self.convergence.walkers if self.convergence else self.pooled_draws(n, rng)
        return np.resize(rng.permutation(walkers), (n, walkers.shape[1]))

    def with_shares(
        self, n_draws: int, rng: np.random.Generator, temperature: float = 1.0
    ) -> "SurrogatePosterior":
        """Return a copy with each mode's share of q ** (1 / `temperature`) measured afresh.

        Each mass is estimated by importance sampling, from `n_draws` candidates.
        """
        if len(self.modes) == 1:
            return replace(self, shares=np.ones(1))
        log_masses = []
        for index, mode in enumerate(self.modes):
            starts = rng.choice(mode.draws.position, n_draws)
            target = self.within(index).at_temperature(temperature)
            log_weights = mode.proposal.candidates(starts, 1, target, rng).log_weight
            # One spurious spike, which no walker has found, must not outweigh the other modes.
            cap = np.quantile(log_weights, 0.99, method="higher") + 3
            log_masses.append(logsumexp(np.minimum(log_weights, cap)))
        return replace(self, shares=softmax(np.maximum(log_masses, -1e300)))

    def pooled_draws(self, n: int, rng: np.random.Generator) -> Array:
        """Return positions (n, D) from the walkers' draws, each mode in proportion to its share."""
        pools = zip(self.modes, rng.multinomial(n, self.shares), strict=True)
        return np.concatenate([m.sample(k, rng) for m, k in pools])

    def merged(self, rng: np.random.Generator, *, is_trusted: bool) -> list[Population]:
        """Return the modes, largest first, with each that is close to a larger one merged into it.

        A poor fit makes up both connections and mass, and a mode that is lost never comes back. So
        only a fit that `is_trusted` also merges modes between which trajectories cross, and drops
        modes of negligible mass.
        """
        kept = dict[int, Population]()
        shares = self.shares.copy()
        crossings = self._crossings(rng) if is_trusted else np.eye(len(shares))
        is_joined = np.minimum(crossings, crossings.T) > _CROSSING
        for i in np.argsort(-shares):
            mode = self.modes[i]
            hosts = [
                j for j in kept if is_joined[i, j] or _distance(mode, self.modes[j]) <= _SEPARATION
            ]
            if hosts:
                shares[host := hosts[0]] += shares[i]
                kept[host] = kept[host].mixed_with(
                    mode.draws, shares[i] / (shares[host] + 1e-300), rng
                )
            elif not (is_trusted and shares[i] < _NEGLIGIBLE_SHARE):
                kept[i] = mode
        return list(kept.values())

    def _crossings(self, rng: np.random.Generator) -> Array:
        """Return the share (c, c) of each mode's unconfined trajectories ending in each region."""
        if len(self.modes) == 1:
            return np.ones((1, 1))
        target = self.density.target
        counts = []
        for mode in self.modes:
            end, _ = hmc_step(target.at(mode.draws.position[-512:]), target, mode.dynamics, rng)
            counts.append(np.bincount(self.regions(end.position), minlength=len(self.modes)))
        return np.array(counts) / np.sum(counts, axis=1, keepdims=True)


@sampler_arithmetic()
def separate(walkers: Population, rng: np.random.Generator) -> list[Population]:
    """Return a population for each well-separated group of the walkers' mixture components."""
    if walkers.fitted is None:
        return [walkers]
    labels = walkers.mixture.joint_logpdf(walkers.draws.position[:, walkers.joint]).argmax(axis=0)
    found, counts = np.unique(labels, return_counts=True)
    found = found[counts > 2 * walkers.size + 2]
    if len(found) < 2:
        return [walkers]
    parts = [walkers.subset(labels == label, rng) for label in found]
    is_near = [[_distance(a, b) < _SEPARATION for a in parts] for b in parts]
    n_groups, groups = connected_components(np.array(is_near))
    return [walkers.subset(np.isin(labels, found[groups == i]), rng) for i in range(n_groups)]


def _distance(a: Population, b: Population) -> float:
    """Return the distance between two populations' means, in pooled standard deviations."""
    pooled = np.c_[a.factor, b.factor] / np.sqrt(2)
    return float(np.linalg.norm(np.linalg.lstsq(pooled, a.mean - b.mean)[0]))
