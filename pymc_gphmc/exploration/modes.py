"""The posterior's separate modes: refit each, weigh them, and drop or merge the spurious."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.special import logsumexp, softmax

from pymc_gphmc._algebra import own_algebra
from pymc_gphmc._types import Array
from pymc_gphmc.emulation.landscape import Landscape, Territories
from pymc_gphmc.emulation.training import Training, train
from pymc_gphmc.mcmc.hamiltonian import hmc_step
from pymc_gphmc.mcmc.mixture import Mixture
from pymc_gphmc.mcmc.population import Population
from pymc_gphmc.mcmc.state import Target
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.posterior.exact import Evaluation
from pymc_gphmc.search.ledger import positions_of

_NEGLIGIBLE_SHARE = 1e-6
_CROSSING = 0.005
_SEPARATION = 3.5  # in standard deviations; the two halves of one normal are 2.7 apart


@dataclass(frozen=True)
class Mode:
    """One mode's walkers and share of the mass, and while exploring its Gaussian process."""

    population: Population
    share: float = 1.0
    training: Training | None = None


def territories_of(modes: Sequence[Mode]) -> Territories:
    parts = [Mixture.single(mode.population.mean, mode.population.factor) for mode in modes]
    return Territories(Mixture.of(parts, np.ones(len(parts))), modes[0].population.continuous)


def pooled_draws(modes: Sequence[Mode], n: int, rng: np.random.Generator) -> Array:
    """Positions (n, D) from among the walkers' draws, each mode in proportion to its share."""
    counts = rng.multinomial(n, [mode.share for mode in modes])
    pools = zip((mode.population.draws.position for mode in modes), counts, strict=True)
    return np.concatenate([rng.choice(pool, count, replace=False) for pool, count in pools])


def trainings_of(
    modes: Sequence[Mode],
    factorisation: Factorisation,
    evaluations: Sequence[Evaluation],
    use_jacobians: bool,
    error: float,
) -> list[Training | None]:
    """Fit each mode's emulator to the calls in its territory; None for a mode that has none."""
    owners = territories_of(modes)(positions_of(evaluations))
    trainings = []
    for index, mode in enumerate(modes):
        own = [e for e, owner in zip(evaluations, owners, strict=True) if owner == index]
        is_empty = all(evaluation.logp == -np.inf for evaluation in own)
        draws, last = mode.population.draws, mode.training
        trainings.append(
            None if is_empty else train(factorisation, own, draws, use_jacobians, last, error)
        )
    return trainings


@own_algebra()
def refit(
    modes: Sequence[Mode],
    factorisation: Factorisation,
    evaluations: Sequence[Evaluation],
    use_jacobians: bool,
    rng: np.random.Generator,
    error: float = 0.0,
) -> tuple[list[Mode], Landscape]:
    """Learn from all `evaluations`, and move each mode's walkers onto the new surrogate."""
    trainings = trainings_of(modes, factorisation, evaluations, use_jacobians, error)
    modes = [replace(m, training=t) for m, t in zip(modes, trainings, strict=True) if t]
    landscape = Landscape(
        factorisation, tuple(t.emulator for t in trainings if t), territories_of(modes)
    )
    targets = [landscape.within(index) for index in range(len(modes))]
    modes = [
        replace(mode, population=mode.population.settled(target, rng))
        for mode, target in zip(modes, targets, strict=True)
    ]
    modes = weighed(modes, targets, 500, rng)
    kept = _distinct(modes, _crossings(modes, landscape, rng))
    if len(kept) < len(modes):
        return refit(kept, factorisation, evaluations, use_jacobians, rng, error)
    return modes, landscape


def weighed(
    modes: Sequence[Mode], targets: Sequence[Target], n_draws: int, rng: np.random.Generator
) -> list[Mode]:
    """Set each mode's share of the mass of all `targets`, by importance sampling."""
    if len(modes) == 1:
        return [replace(modes[0], share=1.0)]
    log_masses = []
    for mode, target in zip(modes, targets, strict=True):
        population = mode.population
        starts = population.draws.position[rng.integers(len(population.draws.logp), size=n_draws)]
        candidates = population.proposal.candidates(starts, 1, target, rng)
        log_masses.append(logsumexp(candidates.log_weight))
    shares = softmax(np.maximum(log_masses, -1e300))
    return [replace(mode, share=share) for mode, share in zip(modes, shares, strict=True)]


def _distinct(modes: Sequence[Mode], crossings: Array) -> list[Mode]:
    """The modes with mass that are neither close to a heavier one nor joined to it by a ridge."""
    is_joined = np.minimum(crossings, crossings.T) > _CROSSING
    kept: list[int] = []
    for i in np.argsort([-mode.share for mode in modes]):
        distances = [_distance(modes[i].population, modes[j].population) for j in kept]
        is_new = min(distances, default=np.inf) > _SEPARATION and not is_joined[i, kept].any()
        if is_new and modes[i].share > _NEGLIGIBLE_SHARE:
            kept.append(i)
    return [modes[i] for i in kept]


def _crossings(modes: Sequence[Mode], landscape: Landscape, rng: np.random.Generator) -> Array:
    """The share (c, c) of each mode's trajectories that end in each territory, if let."""
    if len(modes) == 1:
        return np.ones((1, 1))
    shares = []
    for mode, emulator in zip(modes, landscape.emulators, strict=True):
        target = Target(partial(emulator.density, landscape.factorisation))
        start = target.at(mode.population.draws.position[-512:])
        end, _ = hmc_step(start, target, mode.population.dynamics, rng)
        counts = np.bincount(landscape.territories(end.position), minlength=len(modes))
        shares.append(counts / counts.sum())
    return np.array(shares)


def _distance(a: Population, b: Population) -> float:
    """The distance between two means, in pooled standard deviations."""
    pooled = np.c_[a.factor, b.factor] / np.sqrt(2)
    return float(np.linalg.norm(np.linalg.lstsq(pooled, a.mean - b.mean)[0]))
