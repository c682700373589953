"""Fit one expert, so that it is accurate where its part of the posterior lies."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.stats import chi, chi2
from sklearn.base import clone
from sklearn.gaussian_process.kernels import Kernel

from pymc_gphmc.common.types import Array
from pymc_gphmc.emulator.ceiling import Ceiling
from pymc_gphmc.emulator.expert import Expert, Hyperparameters, nats_per_unit
from pymc_gphmc.emulator.inputs import InputMap, plausible_kinds
from pymc_gphmc.emulator.noise import learn_noise
from pymc_gphmc.emulator.outputs import OutputMap
from pymc_gphmc.emulator.selection import select
from pymc_gphmc.emulator.training_set import Scales, TrainingSet
from pymc_gphmc.gp import GradientGPR
from pymc_gphmc.runs.run import Runs

MAX_POINTS = 2500
MAX_OBSERVATIONS = 5000  # values and gradient entries: a covariance matrix of 200 MB
_RARE = 1e-4
_SURE = 0.3  # nats
_LEEWAY = 2.0


class ModeDraws(NamedTuple):
    """Draws from one part of the posterior: their inputs (n, d), and their log density."""

    inputs: Array
    logp: Array


class PosteriorSummary(NamedTuple):
    """All that an emulator is told of the posterior that it serves.

    Attributes
    ----------
    log_prior, logp : ndarray of shape (n,)
        At each run, the part of the log density that needs no call, and all of it.
    loglik : callable
        Takes rows of the runs and outputs for them (B, m). Returns the rest of the log density
        (B,), and its gradient by the outputs.
    n_parameters : int
    error : float
        The last fit's, in nats, on new runs.
    trusts_jacobians, is_noisy : bool
    foreign : ndarray
        The rows of runs in categories that the posterior lacks, which would only mislead.
    """

    log_prior: Array
    logp: Array
    loglik: Callable[[Array, Array], tuple[Array, Array]]
    n_parameters: int
    error: float
    trusts_jacobians: bool
    is_noisy: bool = False
    foreign: Array = np.zeros(0, int)


def train(
    runs: Runs,
    posterior: PosteriorSummary,
    rows: Array,
    is_own: Array,
    mode_draws: ModeDraws,
    last: Hyperparameters | None,
) -> Expert:
    """Fit the usable runs among `rows`. Those in the mask `is_own` say how far the fit reaches."""
    deficits = (
        _edge(posterior.logp[is_own], mode_draws.logp, posterior.n_parameters) - posterior.logp
    )
    warps = np.zeros(mode_draws.inputs.shape[1], int) if last is None else last.input_map.kinds
    features = InputMap.fit(warps, mode_draws.inputs, runs.inputs[rows])(runs.inputs)
    usable = _usable(rows, features, deficits, _trusted_radius(features[is_own & (deficits < 0)]))
    usable = (usable if posterior.is_noisy else _thinned(usable, features, posterior.error))[
        :MAX_POINTS
    ]
    data = _training_set(runs, posterior, usable, deficits[usable])
    if posterior.is_noisy and last:
        last = replace(last, kernel=_with_noise(last.kernel, last.noise**2 + 1e-6))
    scales, kernel, n_selected = _scales(data, mode_draws.inputs, last, posterior.error)
    maps, size = data.maps(scales, mode_draws.inputs), MAX_OBSERVATIONS * data.has_gradients
    gp = data.fit(GradientGPR(kernel, optimizer=None), maps, size)

    if posterior.is_noisy:
        data, gp = _allowing_for_noise(data, gp, maps)

    def uncertainty(features: Array) -> Array:
        return gp.latent_std(features @ maps[0].axes) * nats_per_unit(gp)

    X, typical, none = maps[0](data.runs.inputs), data.is_typical, np.empty(0, int)
    radius = _widened(_trusted_radius(X[data.deficits < 0]), X.shape[1], uncertainty)
    # Walkers press against the guards where a bent tail goes on. If the fit is sure, those yield.
    sure = _sure_outliers(maps[0](mode_draws.inputs), uncertainty)
    radius = max(radius, _LEEWAY * np.linalg.norm(sure, axis=1).max(initial=0))
    ceiling = Ceiling.fit(np.r_[X[typical], sure], data.loglik[typical], uncertainty, radius)
    hyper = Hyperparameters(
        *maps, gp.kernel_, usable, data.nugget, size, radius, ceiling, none, none, n_selected
    )
    noise = float(np.sqrt(np.mean(data.nugget[typical] ** 2))) * posterior.is_noisy
    hyper = replace(hyper, trend=data.quadratic_mean(maps), offsets=data.offsets, noise=noise)
    return _with_classifier(
        Expert(hyper, gp.predictor(), None, gp), runs, posterior, rows, deficits
    )


def _allowing_for_noise(
    data: TrainingSet, gp: GradientGPR, maps: tuple[InputMap, OutputMap]
) -> tuple[TrainingSet, GradientGPR]:
    """Give each run the noise that is found near it, and fit the log of the mean likelihood."""
    sd, gaps = learn_noise(gp, data.deficits)
    data = replace(
        data, nugget=np.hypot(data.nugget, sd), offsets=np.outer(gaps, np.sign(maps[1].reduce))
    )
    return data, data.fit(GradientGPR(_with_noise(gp.kernel_, 1e-6), optimizer=None), maps)


def _with_noise(kernel: Kernel, variance: float) -> Kernel:
    return clone(kernel).set_params(k1__k2__noise_level=variance)


def _edge(at_runs: Array, at_draws: Array, n_parameters: int) -> float:
    """The log density below which the posterior holds next to no mass."""
    gaussian = at_runs.max() - chi2.isf(_RARE, n_parameters) / 2
    return float(min(gaussian, np.quantile(at_draws, 0.005, method="lower") - 2))


def _trusted_radius(features: Array) -> float:
    furthest = np.linalg.norm(features, axis=1).max(initial=0)
    return float(max(1.2 * furthest, chi.isf(_RARE, features.shape[1])))


def _widened(radius: float, n_features: int, uncertainty: Callable[[Array], Array]) -> float:
    """Twice the radius if the fit is sure even there: a bent tail leaves a sphere early."""
    probes = np.random.default_rng(0).standard_normal((64, n_features))
    probes *= 2 * radius / np.linalg.norm(probes, axis=1, keepdims=True)
    return 2 * radius if uncertainty(probes).max() < _SURE else radius


def _sure_outliers(draws: Array, uncertainty: Callable[[Array], Array]) -> Array:
    """Of the draws' furthest features, those where a call would tell nothing new."""
    furthest = draws[np.argsort(np.linalg.norm(draws, axis=1))[-32:]]
    return furthest[uncertainty(furthest) < _SURE / 3]


def _usable(rows: Array, features: Array, deficits: Array, radius: float) -> Array:
    """The rows that are neither far below the posterior's edge nor far beyond it, newest first."""
    is_near = np.linalg.norm(features[rows], axis=1) < 1.5 * radius
    usable = rows[is_near & (deficits[rows] < 60)][::-1]
    if len(usable) < (least := features.shape[1] + 2):
        return rows[np.argsort(deficits[rows])[: min(least, np.isfinite(deficits[rows]).sum())]]
    # The first rows tune the kernel, so half of them are typical even if the last batches strayed.
    is_typical, turn = deficits[usable] < 0, np.arange(len(usable))
    turn = np.where(is_typical, np.minimum(turn, 2 * np.cumsum(is_typical) - 2), turn)
    return usable[np.argsort(turn, kind="stable")]


def _thinned(rows: Array, features: Array, error: float) -> Array:
    """One of each cluster of runs, such as finite differences, that a poor fit cannot resolve."""
    if error < _SURE or len(rows) < 10 * features.shape[1]:
        return rows
    cells = np.rint(features[rows] / (0.1 * min(error, 3)))
    return rows[np.sort(np.unique(cells, axis=0, return_index=True)[1])]


def _training_set(
    runs: Runs, posterior: PosteriorSummary, rows: Array, deficits: Array
) -> TrainingSet:
    """Deep runs get noise, so that they shape the fit without dominating it.

    So does every run, as a fraction of the last error: a fit that is forced through its runs far
    more closely than it can predict swings wildly between them.
    """
    runs = runs.take(rows)
    nugget = np.hypot(0.05 * np.maximum(deficits, 0), 0.03 * min(posterior.error, 3))
    has_gradients = posterior.trusts_jacobians and any(run.jacobian is not None for run in runs)
    loglik, by_outputs = posterior.loglik(rows, runs.outputs)
    is_loglik = by_outputs.shape[1] == 1 and np.ptp(by_outputs) == 0 and by_outputs.all()
    return TrainingSet(
        runs,
        loglik,
        by_outputs,
        deficits,
        nugget,
        has_gradients,
        posterior.is_noisy,
        bool(is_loglik),
    )


def _scales(
    data: TrainingSet, mode_draws: Array, last: Hyperparameters | None, error: float
) -> tuple[Scales, Kernel, int]:
    """Those of `last`, with its kernel, until the runs have grown by a fifth."""
    inputs, n, kernel = data.runs.inputs, len(data.runs), None
    scales = Scales(np.zeros(mode_draws.shape[1], int), np.zeros(data.by_outputs.shape[1], int))
    if last is not None:
        warps, axes = last.input_map.kinds, last.input_map.axes
        warps = warps * np.choose(warps, plausible_kinds(mode_draws, inputs))
        scales = Scales(warps, last.output_map.kinds, not np.array_equal(axes, np.eye(len(axes))))
        if InputMap.fit(warps, mode_draws, inputs).whiten.shape == last.input_map.whiten.shape:
            kernel = last.kernel
            if 0.9 * last.n_selected < n < 1.2 * last.n_selected:
                return scales, kernel, last.n_selected
    return *select(data, mode_draws, scales, kernel, is_thorough=error > _SURE / 3), n


def _with_classifier(
    expert: Expert, runs: Runs, posterior: PosteriorSummary, rows: Array, deficits: Array
) -> Expert:
    """Fence off the runs that had next to no density although the regression promises some."""
    hyper, inputs = expert.hyper, runs.inputs
    rows = rows[np.linalg.norm(hyper.input_map(inputs[rows]), axis=1) < 1.5 * hyper.radius]
    good, bad = rows[deficits[rows] < 10], rows[deficits[rows] >= 10]
    if not len(bad):
        return expert
    outputs, ceiling, log_penalty, _ = expert.predict(inputs[bad])
    promised = np.minimum(posterior.loglik(bad, outputs)[0], ceiling) + log_penalty
    edge = posterior.logp.max() + deficits.min()
    hyper = replace(hyper, good=good, bad=bad[posterior.log_prior[bad] + promised > edge])
    return replace(expert, hyper=hyper, classifier=hyper.classifier(runs))
