"""Fit an emulator to the calls made around one mode."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.stats import chi, chi2
from sklearn.gaussian_process.kernels import Kernel

from pymc_gphmc._types import Array
from pymc_gphmc.emulation.barrier import fit_barrier
from pymc_gphmc.emulation.ceiling import Ceiling
from pymc_gphmc.emulation.emulator import Emulator
from pymc_gphmc.emulation.inputs import InputMap, plausible_kinds
from pymc_gphmc.emulation.selection import N_COMPARED, Calls, choose_links, choose_warps
from pymc_gphmc.gp import GradientGPR
from pymc_gphmc.mcmc.state import State
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.posterior.exact import Evaluation

MAX_POINTS = 2500
MAX_OBSERVATIONS = 5000  # values and gradient entries: a covariance matrix of 200 MB
_TUNING_OBSERVATIONS = 700
_RARE = 1e-4
_SURE = 0.3  # nats


@dataclass(frozen=True)
class Training:
    """An emulator, with what the next fit starts from and what its uncertainty needs."""

    emulator: Emulator
    gp: GradientGPR
    warps: Array
    links: Array
    n_tuned: int  # how many calls there were when the hyperparameters were last chosen

    def uncertainty(self, inputs: Array) -> Array:
        """The standard deviation (B,) of the surrogate log density, in nats."""
        return _nats(self.gp, np.nan_to_num(self.emulator.features(inputs)))


def train(
    factorisation: Factorisation,
    evaluations: Sequence[Evaluation],
    draws: State,
    use_jacobians: bool,
    last: Training | None,
    error: float,
) -> Training:
    """Fit `evaluations`, so as to be accurate where the posterior `draws` lie.

    `error` is the last fit's, on new calls. A fit forced through its calls far more closely than
    it can predict swings wildly between them, so a fraction of that error is allowed as noise.
    """
    logps = np.array([evaluation.logp for evaluation in evaluations])
    depths = _edge(logps, draws) - logps
    cloud = factorisation.before(draws.position)[0]
    cloud = cloud[np.isfinite(cloud).all(axis=1)]
    calls = _usable_calls(factorisation, evaluations, depths, cloud, use_jacobians, last)
    calls = replace(calls, slack=np.hypot(calls.slack, 0.03 * min(error, 3)))
    warps = np.zeros(cloud.shape[1], int) if last is None else last.warps
    links = np.zeros(calls.outputs.shape[1], int) if last is None else last.links
    warps = warps * np.choose(warps, plausible_kinds(cloud, calls.inputs))
    kernel, n_tuned = (None, 0) if last is None else (last.gp.kernel_, last.n_tuned)
    n_features = InputMap.fit(warps, cloud, calls.inputs).whiten.shape[1]
    if last is not None and n_features != last.gp.n_features_in_:
        kernel = None
    if kernel is None or not 0.9 * n_tuned < len(calls.inputs) < 1.2 * n_tuned:
        warps, links, kernel = _tune(calls, cloud, warps, links, kernel)
        n_tuned = len(calls.inputs)
    input_map, output_map = calls.maps(warps, links, cloud)
    gp = calls.fit(GradientGPR(kernel, optimizer=None), input_map, output_map, MAX_OBSERVATIONS)
    radius, typical = _widened(_trusted_radius(gp.X_train_[calls.depths < 0]), gp), calls.is_typical
    ceiling = Ceiling.fit(gp.X_train_[typical], calls.after[typical], partial(_nats, gp), radius)
    emulator = Emulator(input_map, gp.predictor(), output_map, radius, ceiling)
    return Training(
        _with_barrier(emulator, factorisation, evaluations, depths), gp, warps, links, n_tuned
    )


def _nats(gp: GradientGPR, features: Array) -> Array:
    """The uncertainty of the log density, to which each output component adds as much."""
    return gp.latent_std(features) * np.sqrt(gp.y_train_.shape[1])


def _edge(logps: Array, draws: State) -> float:
    """The log density below which the posterior holds next to no mass."""
    gaussian = logps.max() - chi2.isf(_RARE, draws.position.shape[1]) / 2
    return float(min(gaussian, np.quantile(draws.logp, 0.005, method="lower") - 2))


def _trusted_radius(features: Array) -> float:
    furthest = np.linalg.norm(features, axis=1).max(initial=0)
    return float(max(1.2 * furthest, chi.isf(_RARE, features.shape[1])))


def _widened(radius: float, gp: GradientGPR) -> float:
    """Twice the radius if the fit is sure even there: a bent tail leaves a sphere early."""
    probes = np.random.default_rng(0).standard_normal((64, gp.n_features_in_))
    probes *= 2 * radius / np.linalg.norm(probes, axis=1, keepdims=True)
    return 2 * radius if _nats(gp, probes).max() < _SURE else radius


def _usable_calls(
    factorisation: Factorisation,
    evaluations: Sequence[Evaluation],
    depths: Array,
    cloud: Array,
    use_jacobians: bool,
    last: Training | None,
) -> Calls:
    """The calls that are neither far below the posterior's edge nor far beyond it, newest first."""
    inputs = np.array([evaluation.inputs for evaluation in evaluations])
    warps = np.zeros(inputs.shape[1], int) if last is None else last.warps
    features = InputMap.fit(warps, cloud, inputs)(inputs)
    is_near = np.linalg.norm(features, axis=1) < 1.5 * _trusted_radius(features[depths < 0])
    index = np.flatnonzero(is_near & (depths < 60))[::-1]
    # The first calls tune the kernel, so half of them are typical even if the last batches strayed.
    is_typical, turn = depths[index] < 0, np.arange(len(index))
    turn = np.where(is_typical, np.minimum(turn, 2 * np.cumsum(is_typical) - 2), turn)
    index = index[np.argsort(turn, kind="stable")][:MAX_POINTS]
    if len(index) < features.shape[1] + 2:
        index = np.argsort(depths)[: min(features.shape[1] + 2, np.isfinite(depths).sum())]
    kept = [evaluations[i] for i in index]
    outputs = np.array([evaluation.outputs for evaluation in kept])
    after, _, by_outputs = factorisation.after(np.array([e.position for e in kept]), outputs)
    jacobians = [evaluation.jacobian if use_jacobians else None for evaluation in kept]
    slack = 0.05 * np.maximum(depths[index], 0)  # Deep calls shape the fit without dominating it.
    return Calls(inputs[index], outputs, after, by_outputs, jacobians, depths[index], slack)


def _tune(
    calls: Calls, cloud: Array, warps: Array, links: Array, kernel: Kernel | None
) -> tuple[Array, Array, Kernel]:
    """Choose the warps, the links and the kernel's hyperparameters."""
    n_features = InputMap.fit(warps, cloud, calls.inputs).whiten.shape[1]
    n_quadratic = int(0.75 * n_features**2)  # half as many again as a quadratic has terms
    n_compared, size = max(N_COMPARED, n_quadratic), max(_TUNING_OBSERVATIONS, n_quadratic)
    links = choose_links(calls.head(n_compared), cloud, warps, links, kernel)
    chosen = choose_warps(calls.head(n_compared), cloud, warps, links, kernel, n_compared)
    input_map, output_map = calls.maps(chosen, links, cloud)
    kernel = kernel if input_map.whiten.shape[1] == n_features else None
    gp = GradientGPR(kernel, max_iter=15 if kernel else 30, length_scale_spread=1.0)
    return chosen, links, calls.for_size(size).fit(gp, input_map, output_map, size).kernel_


def _with_barrier(
    emulator: Emulator,
    factorisation: Factorisation,
    evaluations: Sequence[Evaluation],
    depths: Array,
) -> Emulator:
    """Fence off the calls that had next to no density although the emulator promises some."""
    is_good = depths < 10
    if is_good.all():
        return emulator
    logps = np.array([evaluation.logp for evaluation in evaluations])
    edge = logps.max() + depths.min()
    promised = emulator.value(factorisation, np.array([e.position for e in evaluations]))
    features = emulator.input_map(np.array([evaluation.inputs for evaluation in evaluations]))
    is_near = np.linalg.norm(features, axis=1) < 1.5 * emulator.radius
    rows = is_near & (is_good | (promised > edge))
    return replace(emulator, barrier=fit_barrier(features[rows], is_good[rows]))
