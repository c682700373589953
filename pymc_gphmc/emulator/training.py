"""Fit one expert, so that it is accurate where its part of the posterior lies."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.stats import chi, chi2
from sklearn.base import clone
from sklearn.gaussian_process.kernels import Kernel

from pymc_gphmc.common.types import Array
from pymc_gphmc.emulator.expert import Expert, Hyperparameters, uncertainty_at
from pymc_gphmc.emulator.inputs import STRAIGHT, InputMap, first_of_each, plausible_kinds
from pymc_gphmc.emulator.noise import learn_noise
from pymc_gphmc.emulator.outputs import IDENTITY
from pymc_gphmc.emulator.selection import N_COMPARED, select
from pymc_gphmc.emulator.trainer import Design, train
from pymc_gphmc.emulator.training_set import Scales, TrainingSet
from pymc_gphmc.gp import GradientGPR
from pymc_gphmc.runs.run import Runs

MAX_POINTS = 2500  # the most runs that one expert learns from
MAX_OBSERVATIONS = 5000  # values and gradient entries: a covariance matrix of 200 MB
_TAIL_MASS = 1e-4  # the share of a normal posterior's mass that lies beyond its edge
ACCURATE = 0.3  # nats of uncertainty or error, below which a fit counts as accurate
# The sphere reaches at least this many times as far as any draw at which the GP is confident.
_RADIUS_MARGIN = 2.0


class ModeDraws(NamedTuple):
    """Posterior draws from one mode, or from all: their inputs (n, d) and log densities."""

    inputs: Array
    logp: Array


class PosteriorSummary(NamedTuple):
    """Everything that an emulator is told about the posterior for which it is fitted.

    Attributes
    ----------
    log_prior, logp : ndarray of shape (n,)
        At each run, the part of the log density that needs no call, and the whole log density.
    loglik : callable
        Takes rows of the runs and outputs for them (B, m). Returns the rest of the log density
        (B,), and its gradient with respect to the outputs.
    n_parameters : int
    error : float
        The last fit's surrogate error on held-out runs, in nats.
    trusts_jacobians, is_noisy : bool
        Whether to learn from the runs' Jacobians, and whether the simulator is stochastic.
    foreign : ndarray
        The rows of runs in categories that the posterior lacks, which would mislead the fit.
    """

    log_prior: Array
    logp: Array
    loglik: Callable[[Array, Array], tuple[Array, Array]]
    n_parameters: int
    error: float
    trusts_jacobians: bool
    is_noisy: bool = False
    foreign: Array = np.zeros(0, int)


def train_expert(
    runs: Runs,
    posterior: PosteriorSummary,
    rows: Array,
    is_own: Array,
    mode_draws: ModeDraws,
    last: Hyperparameters | None,
) -> Expert:
    """Return an expert, with its guards, fitted to the usable runs among `rows`.

    The mask `is_own` marks the runs that the gate assigns to this expert. Those runs set the
    posterior's edge, and how distant a usable run may be. `last` holds the previous fit's choices.
    """
    warps = last.input_map.kinds if last else STRAIGHT
    deficits = deficits_of(posterior, is_own, mode_draws)
    usable, data = nearby_runs(runs, posterior, rows, is_own, mode_draws, warps)
    if posterior.is_noisy and last:
        last = last._replace(kernel=_with_noise(last.kernel, last.noise**2 + 1e-6))
    scales, kernel, n_selected = _scales_and_kernel(data, last, posterior.error)
    design = data.design(scales)
    size = MAX_OBSERVATIONS * data.has_gradients
    gp = data.fit(design, kernel, size)
    nugget = data.nugget
    offsets = None
    noise = 0.0
    if posterior.is_noisy:  # The GP is to learn the log of the mean likelihood, with local noise.
        sd, biases = learn_noise(gp, data.deficits)
        nugget = np.hypot(nugget, sd)
        offsets = np.outer(biases, np.sign(design.output_map.reduce))
        noise = float(np.sqrt(np.mean(nugget[data.is_typical] ** 2)))
        gp = train(design, data.runs, nugget, _with_noise(gp.kernel_, 1e-6), offsets=offsets)
    hyper = Hyperparameters(
        design,
        gp.kernel_,
        usable,
        nugget,
        size,
        _sphere_radius(design, gp, data),
        data.ceiling,
        n_selected=n_selected,
        offsets=offsets,
        noise=noise,
    )
    return guarded_expert(hyper, gp, runs, posterior, rows, deficits)


def deficits_of(posterior: PosteriorSummary, is_own: Array, mode_draws: ModeDraws) -> Array:
    """Return how far each run lies below the edge of the mode that the runs `is_own` are in."""
    gaussian = posterior.logp[is_own].max() - chi2.isf(_TAIL_MASS, posterior.n_parameters) / 2
    edge = min(gaussian, np.quantile(mode_draws.logp, 0.005, method="lower") - 2)
    return edge - posterior.logp


def nearby_runs(
    runs: Runs,
    posterior: PosteriorSummary,
    rows: Array,
    is_own: Array,
    mode_draws: ModeDraws,
    warps: Array | int,
) -> tuple[Array, TrainingSet]:
    """Return those of the `rows` that a kernel can learn from, and their training set."""
    deficits = deficits_of(posterior, is_own, mode_draws)
    features = InputMap.fit(warps, mode_draws.inputs, runs.inputs[rows])(runs.inputs)
    radius = _trusted_radius(features[is_own & (deficits < 0)])
    usable = _usable_rows(rows, features, deficits, radius)
    if not posterior.is_noisy:
        usable = _one_per_cluster(usable, features, posterior.error)
    usable = usable[:MAX_POINTS]
    return usable, _training_set(runs, posterior, usable, mode_draws.inputs, deficits[usable])


def _sphere_radius(design: Design, gp: GradientGPR, data: TrainingSet) -> float:
    """Return the radius of a sphere that stands as far out as the fit is sure."""
    X = design.input_map(data.runs.inputs)
    radius = _trusted_radius(X[data.deficits < 0])
    # Twice that radius is better where it is safe, as a curved tail soon leaves a small sphere.
    probes = np.random.default_rng(0).standard_normal((64, X.shape[1]))
    probes *= 2 * radius / np.linalg.norm(probes, axis=1, keepdims=True)
    if uncertainty_at(probes, design, gp).max() < ACCURATE:
        radius *= 2
    # Walkers press against the sphere where a curved tail goes on. If the GP is confident there,
    # the sphere is moved outwards.
    draws = design.input_map(data.draws)
    distances = np.linalg.norm(draws, axis=1)
    furthest = np.argsort(distances)[-32:]
    confident = furthest[uncertainty_at(draws[furthest], design, gp) < ACCURATE / 3]
    return max(radius, _RADIUS_MARGIN * distances[confident].max(initial=0))


def _with_noise(kernel: Kernel, variance: float) -> Kernel:
    """Return a copy of `kernel` whose white noise has this `variance`."""
    return clone(kernel).set_params(k1__k2__noise_level=variance)


def _trusted_radius(features: Array) -> float:
    """Return a radius that holds these `features`, and nearly all of a standard normal."""
    furthest = np.linalg.norm(features, axis=1).max(initial=0)
    return float(max(1.2 * furthest, chi.isf(_TAIL_MASS, features.shape[1])))


def _usable_rows(rows: Array, features: Array, deficits: Array, radius: float) -> Array:
    """Return the rows that are neither far below the posterior's edge nor far out, newest first.

    If too few qualify, the rows with the highest density are returned instead.
    """
    is_near = np.linalg.norm(features[rows], axis=1) < 1.5 * radius
    usable = rows[is_near & (deficits[rows] < 60)][::-1]
    if len(usable) < (least := features.shape[1] + 2):
        return rows[np.argsort(deficits[rows])[: min(least, np.isfinite(deficits[rows]).sum())]]
    # The first rows tune the kernel, so half of them are typical even if the last batches strayed.
    is_typical = deficits[usable] < 0
    turn = np.arange(len(usable))
    turn = np.where(is_typical, np.minimum(turn, 2 * np.cumsum(is_typical) - 2), turn)
    return usable[np.argsort(turn, kind="stable")]


def _one_per_cluster(rows: Array, features: Array, error: float) -> Array:
    """Return `rows` with one run from each cluster that a fit with this `error` cannot resolve.

    Finite differences make such clusters.
    """
    if error < ACCURATE or len(rows) < 10 * features.shape[1]:
        return rows
    return first_of_each(rows, np.rint(features / (0.1 * min(error, 3))))


def _training_set(
    runs: Runs, posterior: PosteriorSummary, rows: Array, draws: Array, deficits: Array
) -> TrainingSet:
    """Return the training set of these `rows`, with a nugget for each run.

    The nugget grows with the run's deficit, so that runs far below the posterior shape the fit
    without dominating it. Every nugget also includes a fraction of the last error, because a fit
    that is forced through its runs far more closely than it can predict oscillates between them.
    That matters most at a sharp peak, whose exact interpolation oscillates widely in the tails.
    """
    runs = runs.take(rows)
    nugget = np.hypot(0.05 * np.maximum(deficits, 0), 0.03 * min(posterior.error, 3))
    has_gradients = posterior.trusts_jacobians and any(run.jacobian is not None for run in runs)
    loglik, by_outputs = posterior.loglik(rows, runs.outputs)
    is_loglik = by_outputs.shape[1] == 1 and np.ptp(by_outputs) == 0 and by_outputs.all()
    return TrainingSet(
        runs,
        draws,
        loglik,
        by_outputs,
        deficits,
        nugget,
        has_gradients,
        posterior.is_noisy,
        bool(is_loglik),
    )


def _scales_and_kernel(
    data: TrainingSet, last: Hyperparameters | None, error: float
) -> tuple[Scales, Kernel, int]:
    """Return the scales, the kernel and the number of runs on which they were chosen.

    The choices of `last` are kept until the runs have grown by a fifth, or shrunk by a tenth.
    """
    n = len(data.runs)
    kernel = None
    warps = plausible_warps(last, data.draws, data.runs.inputs)
    scales = Scales(warps, IDENTITY)
    if last is not None:
        axes = last.input_map.axes
        scales = Scales(warps, last.output_map.kinds, not np.array_equal(axes, np.eye(len(axes))))
        if data.n_features(warps) == last.input_map.n_features:
            kernel = last.kernel
            if 0.9 * last.n_selected < n < 1.2 * last.n_selected:
                return scales, kernel, last.n_selected
    # Many runs deserve more than a first guess at the scales.
    if kernel is None and n > N_COMPARED:
        scales, kernel = select(data, scales, None, is_thorough=False)
    return *select(data, scales, kernel, is_thorough=error > ACCURATE / 3), n


def plausible_warps(last: Hyperparameters | None, draws: Array, seen: Array) -> Array:
    """Return the kinds of warp (d,) of `last` where they are still plausible, and else no warp."""
    warps = last.input_map.kinds if last else STRAIGHT
    return warps * np.choose(warps, plausible_kinds(draws, seen))


def guarded_expert(
    hyper: Hyperparameters,
    gp: GradientGPR,
    runs: Runs,
    posterior: PosteriorSummary,
    rows: Array,
    deficits: Array,
) -> Expert:
    """Return the expert of `gp`, with a failure classifier for the runs that it overpredicts.

    Those are the runs with almost no true density that the regression puts above the edge.
    """
    expert = Expert(hyper, gp.predictor(), None, gp)
    inputs = runs.inputs
    rows = rows[np.linalg.norm(hyper.input_map(inputs[rows]), axis=1) < 1.5 * hyper.radius]
    good = rows[deficits[rows] < 10]
    bad = rows[deficits[rows] >= 10]
    if not len(bad):
        return expert
    outputs, ceiling, log_penalty, _ = expert.predict(inputs[bad])
    predicted = np.minimum(posterior.loglik(bad, outputs)[0], ceiling) + log_penalty
    edge = posterior.logp.max() + deficits.min()
    hyper = hyper._replace(good=good, bad=bad[posterior.log_prior[bad] + predicted > edge])
    return replace(expert, hyper=hyper, classifier=hyper.classifier(runs))
