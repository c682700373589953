"""Choose, from the runs, the scales and the kernel with which the simulator is easiest to learn."""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.linalg import solve_triangular
from sklearn.base import clone
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, Kernel, Matern, WhiteKernel
from sklearn.utils import gen_batches

from pymc_gphmc.common.types import Array
from pymc_gphmc.emulator.inputs import LOGARITHM, InputMap, plausible_kinds
from pymc_gphmc.emulator.outputs import MOST_NUMBERS, Link, possible_kinds
from pymc_gphmc.emulator.training_set import Scales, TrainingSet
from pymc_gphmc.gp import GradientGPR, PolynomialTrend

N_COMPARED = 300
"""The number of observations on which scales are compared: few enough to refit for every input."""

_TUNING_OBSERVATIONS = 700  # values and gradient entries on which the kernel is tuned
# The Matérn kernel gets this bonus, in nats for each observation. A change of axes has to gain a
# quarter as much.
_MATERN_BONUS = 0.1
_WARP_ODDS = 4.0  # nats that a change of warp has to gain, over all the components together
_NOISELESS = 1e-3  # the most white noise, in squared nats, that counts as none
# With this kernel a GP is, in effect, its polynomial fitted by least squares.
_LEAST_SQUARES = ConstantKernel(1e-12) * RBF() + WhiteKernel(1e-4) + PolynomialTrend([1e3] * 3)


def select(
    data: TrainingSet, scales: Scales, kernel: Kernel | None, *, is_thorough: bool
) -> tuple[Scales, Kernel]:
    """Return improved scales and a tuned kernel, starting from those given.

    If `is_thorough` and there is a kernel to start from, its smoothness and its axes are also
    chosen again.
    """
    n_features = data.n_features(scales.warps)
    n_quadratic = int(0.75 * n_features**2)  # about 1.5 times the number of terms in a quadratic
    n_compared = max(N_COMPARED, n_quadratic)
    size = max(_TUNING_OBSERVATIONS, n_quadratic)
    head = data.head(n_compared)
    scales = scales._replace(links=choose_links(head, scales, kernel))
    scales = scales._replace(warps=choose_warps(head, scales, kernel, n_compared))
    if data.n_features(scales.warps) != n_features:
        kernel = None
    if is_thorough and kernel is not None:
        kernel = _with_trend_restored(kernel)
        scales, kernel = choose_kernel(head.for_size(n_compared), scales, kernel, n_compared)
    return scales, data.for_size(size).fit(data.design(scales), kernel, size, tunes=True).kernel_


def choose_kernel(
    data: TrainingSet, scales: Scales, kernel: Kernel, size: int
) -> tuple[Scales, Kernel]:
    """Return the scales and the kernel with the best smoothness and axes, by marginal likelihood.

    The other smoothness is tried first. The squared-exponential kernel is best for an analytic
    function that is well resolved. But a plateau, a wall or a cusp forces short length scales on
    that kernel, which the Matérn kernel does not need.

    The other axes are tried next. The length scales lie either along the posterior's whitened axes
    or along the inputs. The latter suits an input that matters on only one side of the posterior.
    """
    design = data.design(scales)
    other = scales._replace(is_along_inputs=not scales.is_along_inputs)
    # A kernel that explains the function as noise is at a local optimum, so a new one is tried too.
    fits_as_noise = kernel.k1.k2.noise_level > _NOISELESS and not data.is_noisy
    starts = [kernel, _other_smoothness(kernel), *[None] * bool(fits_as_noise)]
    best = max((data.fit(design, each, size, tunes=True) for each in starts), key=_kernel_score)
    other_design = data.design(other)
    rival = data.fit(other_design, best.kernel_, size, tunes=True)
    gain = rival.log_marginal_likelihood_value_ - best.log_marginal_likelihood_value_
    gain += _log_jacobian(data, other_design.input_map, rival)
    gain -= _log_jacobian(data, design.input_map, best)
    if gain > _MATERN_BONUS / 4 * best.alpha_.size:
        return other, rival.kernel_
    return scales, best.kernel_


def choose_warps(data: TrainingSet, scales: Scales, kernel: Kernel | None, size: int) -> Array:
    """Return the kinds of warp (d,) with the best marginal likelihood on `size` observations.

    The search is greedy. All inputs are changed together and then, if fits are cheap, one at a
    time.
    """
    warps = scales.warps
    plausible = plausible_kinds(data.draws, data.runs.inputs)
    # A noisy simulator's inputs are unconstrained, and tempered walkers could not cross a
    # logarithm's zero.
    plausible[LOGARITHM] &= not data.is_noisy
    if not plausible[1:].any():
        return warps
    input_map, output_map, *_ = data.design(scales)
    # An untuned kernel would choose almost at random. Gradients determine a quadratic instead.
    is_quadratic = kernel is None and data.has_gradients

    def loss(kinds: Array) -> float:
        design = data.design(scales._replace(warps=kinds), output_map)
        own_kernel = kernel if design.input_map.n_features == input_map.n_features else None
        gp = data.fit(design, _LEAST_SQUARES if is_quadratic else own_kernel, size)
        # The kernel's amplitude is profiled out, or it would favour the warps it was tuned on.
        squares = np.sum((gp.L_.T @ gp.alpha_) ** 2)
        stretch = _log_jacobian(data, design.input_map, gp) / gp.y_train_.shape[1]
        return len(gp.L_) / 2 * np.log(squares + 1e-300) + np.log(np.diag(gp.L_)).sum() - stretch

    everything = np.arange(len(warps))
    changes = [(everything, 0 * warps), (everything, LOGARITHM * plausible[LOGARITHM])]
    if size <= N_COMPARED:
        changes += [(column, kind) for column, kind in np.argwhere(plausible.T)]
    least = loss(warps)
    margin = max(1, _WARP_ODDS / len(output_map.expand))
    for columns, kinds in changes:
        trial = warps.copy()
        trial[columns] = kinds
        if (trial != warps).any() and (score := loss(trial)) < least - margin:
            warps = trial
            least = score
    return warps


def choose_links(data: TrainingSet, scales: Scales, kernel: Kernel | None) -> Array | int:
    """Return the kinds of link (m,) whose leave-one-out errors change the log density least."""
    if data.is_noisy or data.is_loglik or not possible_kinds(data.outputs)[1:].any():
        return scales.links
    design = data.design(scales)
    # A flexible kernel fits every link about as well, and would miss one that is exactly linear.
    linear = design._replace(degree="linear")
    rivals = (design, kernel), (linear, _LEAST_SQUARES), (design, _LEAST_SQUARES)
    smoothers = [_leave_one_out(data.fit(*rival).L_) for rival in rivals]
    return least_harmful_links(data, lambda linked: np.array(smoothers) @ linked)[0]


def least_harmful_links(data: TrainingSet, errors: Callable[[Array], Array]) -> tuple[Array, float]:
    """Return the kinds of link (m,) whose errors change the log density least, and that change.

    The change, or *harm*, is in nats, averaged over the typical runs and summed over the outputs.
    `errors` maps targets (n, m) to the errors (c, n, m) of c fits, of which the best counts.
    """
    outputs = data.outputs
    harms = np.empty(possible_kinds(outputs).shape)
    for columns in gen_batches(outputs.shape[1], 1 + MOST_NUMBERS // 4 // len(outputs)):
        part = outputs[:, columns]
        for kind, allowed in enumerate(possible_kinds(part)):
            link = Link.of(kind * allowed, part)
            linked = link(part)
            slopes = link.pullback(part, data.by_outputs[:, columns])
            nats = errors(linked - np.median(linked, axis=0)) * slopes
            harm = np.abs(nats[:, data.is_typical]).mean(axis=1).min(axis=0)
            harms[kind, columns] = np.where(allowed, harm, np.inf)
    return harms.argmin(axis=0), float(harms.min(axis=0).sum())


def _kernel_score(gp: GradientGPR) -> float:
    """Return the log marginal likelihood, with a bonus for a Matérn kernel on many observations.

    The Matérn kernel gains more from further runs, so it should win a tie.
    """
    is_favoured = isinstance(gp.kernel_.k1.k1.k2, Matern) and len(gp.L_) > N_COMPARED / 2
    return gp.log_marginal_likelihood_value_ + _MATERN_BONUS * is_favoured * gp.alpha_.size


def _with_trend_restored(kernel: Kernel) -> Kernel:
    """Return a copy of `kernel` with its trend's amplitudes raised to at least 1e-3.

    An amplitude that has been tuned to almost zero has no gradient, and would never grow again.
    """
    amplitudes = np.maximum(kernel.k2.amplitudes, 1e-3)
    return clone(kernel).set_params(k2__amplitudes=amplitudes)


def _other_smoothness(kernel: Kernel) -> Kernel:
    """Return `kernel` with Matérn in place of squared-exponential, or the reverse.

    The Matérn kernel needs longer length scales, so those are rescaled too.
    """
    shape = kernel.k1.k1.k2
    family, stretch = (RBF, 1 / 3) if isinstance(shape, Matern) else (partial(Matern, nu=2.5), 3)
    other = family(stretch * shape.length_scale, shape.length_scale_bounds)
    return clone(kernel).set_params(k1__k1__k2=other)


def _log_jacobian(data: TrainingSet, input_map: InputMap, gp: GradientGPR) -> float:
    """Return the log Jacobian that makes marginal likelihoods comparable between input maps.

    Gradients are observed along the map's axes, so their likelihood depends on the map's scale.
    """
    n, k = gp.X_train_.shape
    tangents = input_map.tangents(data.runs.inputs[: (len(gp.L_) - n) // k])
    volumes = np.log(np.linalg.svd(tangents, compute_uv=False))
    return float(np.nan_to_num(volumes, neginf=0).sum()) * gp.y_train_.shape[1]


def _leave_one_out(L: Array) -> Array:
    """Return the matrix from targets to leave-one-out errors (Rasmussen and Williams, eq. 5.12)."""
    precision = precision_of(L)
    return precision / np.diag(precision)[:, None]


def precision_of(L: Array) -> Array:
    """Return the inverse of L L', for a lower-triangular L."""
    root = solve_triangular(L, np.eye(len(L)), lower=True)
    return root.T @ root
