"""One local search: which calls it asks for at each stage, and how it learns from the results."""

from dataclasses import replace

import numpy as np
from scipy.spatial.distance import cdist

from pymc_gphmc.common.types import Array
from pymc_gphmc.posterior.evaluations import Evaluation, Evaluations
from pymc_gphmc.search import stencils
from pymc_gphmc.search.local_model import (
    LocalModel,
    Spline,
    by_outputs,
    has_residuals,
    jacobian_slopes,
    quasi_newton,
    regression_model,
)
from pymc_gphmc.state.local_search import LocalSearch, SearchContext, Stage, log_volume

_RADIUS_MULTIPLES = 1, 3, 1 / 3  # multiples of the trust region's radius, for each step's trials
_JITTER = 0.05  # the share of a step's gain that its jitter may lose
_NEGLIGIBLE_GAIN = 0.1  # the expected gain, in nats, under which a search stops climbing
_MAX_STEPS = 80
_MAX_WIDTHS = 5  # the most times that a search measures the width of its normal
_FUNNEL = 5.0  # the fall in log mass, in nats, at which a search is taken to be entering a funnel


def n_wanted(search: LocalSearch, context: SearchContext) -> int:
    """Return the fewest calls with which the local search can go on."""
    if search.stage == Stage.STEP:
        return len(_RADIUS_MULTIPLES)
    if search.stage == Stage.SAMPLE:
        return max(1, _n_lacking(search, context))
    return max(1, len(stencils.look_up(search, context)[1])) if search.is_running else 0


def positions(
    search: LocalSearch, n: int, context: SearchContext, rng: np.random.Generator
) -> Array:
    """Return up to `n` positions at which the local search wants to call next."""
    if search.stage == Stage.STEP:
        return _trials(search, n, context, rng)
    if search.stage == Stage.SAMPLE:
        white = rng.standard_normal((n, search.factor.shape[1]))
        return search.centre.position + white @ search.factor.T
    return stencils.look_up(search, context)[1][:n]


def advance(search: LocalSearch, answers: Evaluations, context: SearchContext) -> LocalSearch:
    """Return the search after it has learnt the `answers` at its `positions`.

    Any of the answers may be missing.
    """
    if not search.is_running:
        return replace(search, n_around=search.n_around + len(answers))
    search = replace(search, n_calls=search.n_calls + len(answers))
    if search.stage == Stage.STEP and answers:
        return _take_step(search, answers, context)
    if search.stage == Stage.SAMPLE and answers:
        return replace(search, stage=Stage.AWAITS_WALKERS)
    if search.stage in (Stage.STEP, Stage.SAMPLE):
        return search
    found, missing = stencils.look_up(search, context)
    if len(missing):
        return search
    if search.stage == Stage.START:
        return begin(search, found[0], context)
    if search.stage == Stage.DIFFERENCES:
        return _with_gradient(search, stencils.gradient(search, found, context.prior), context)
    factor, is_stable, is_flank = stencils.measure_width(search, found, context.prior)
    search = replace(search, factor=factor, n_widths=search.n_widths + 1)
    if not is_stable and search.n_widths < _MAX_WIDTHS:
        return search
    if is_flank:
        return _update_slopes(
            replace(search, radius=1.0, logp_history=search.logp_history[-1:]), context
        )
    return _start_sampling(search, context)


def begin(search: LocalSearch, centre: Evaluation, context: SearchContext) -> LocalSearch:
    """Return the search as it sets out from `centre`, or ended if the density there is zero."""
    if centre.logp == -np.inf:
        return replace(search, stage=Stage.ENDED)
    prior = context.prior
    search = replace(search, centre=centre, logp_history=(centre.logp,))
    if not has_residuals(prior, centre):  # A long step could land in another basin unnoticed.
        gaps = cdist(prior.features(centre.inputs[None]), prior.features(context.runs.inputs))
        spacing = np.quantile(gaps, 0.03, method="higher") or np.inf
        search = replace(search, radius=min(search.radius, 2 * spacing))
    return _update_slopes(search, context)


def stop_climbing(search: LocalSearch, context: SearchContext) -> LocalSearch:
    """Return the search with its climb over, ready to measure its width or sample around it."""
    if len(search.path) and search.n_widths < _MAX_WIDTHS:
        return replace(search, stage=Stage.WIDTH)
    return _start_sampling(search, context)


def _model(search: LocalSearch, context: SearchContext) -> LocalModel:
    """Return the local model at the centre: BFGS if there is a path, or else a regression."""
    centre = search.centre
    if len(search.path):
        deficit = max(context.best - centre.logp, 0) + context.prior.n_features
        return quasi_newton(context.prior, centre, search.path, search.gradients, deficit)
    has_jacobian = context.uses_jacobian and centre.jacobian is not None
    return regression_model(context.prior, centre, context.good_runs, has_jacobian=has_jacobian)


def _trials(search: LocalSearch, n: int, context: SearchContext, rng: np.random.Generator) -> Array:
    """Return `n` trial positions at several step lengths, most jittered to aid the regression."""
    model = _model(search, context)
    trials = []
    for index, multiple in enumerate(_RADIUS_MULTIPLES[:n]):
        radius = multiple * search.radius
        step, gain = replace(model, curvature=model.curvature / multiple).best_step(radius)
        _, curvatures, axes = model.linearised().expand(step)
        temperature = max(0.5, _JITTER * gain / len(step))
        widths = 1 / np.sqrt(curvatures / temperature + 4 * len(step) / radius**2)
        jitter = rng.standard_normal((len(range(index, n, len(_RADIUS_MULTIPLES))), len(step)))
        if gain > 0 and (index == 0 or len(search.path)):
            jitter[0] = 0
        trials.append(step + (jitter * widths) @ axes.T)
    positions = model.positions(np.concatenate(trials))
    level, gain = _other_level(search, model)
    return np.r_[level[None], positions[:-1]] if gain > _NEGLIGIBLE_GAIN else positions


def _other_level(search: LocalSearch, model: LocalModel) -> tuple[Array, float]:
    """Return the best move of one integer, and its gain.

    Only a regression can predict such a move, and a neighbour keeps to its own level.
    """
    if search.is_neighbour or len(search.path):
        return search.centre.position, -np.inf
    return model.best_level()


def _take_step(search: LocalSearch, trials: Evaluations, context: SearchContext) -> LocalSearch:
    """Return the search moved to any better trial, with its trust region resized to suit."""
    prior = context.prior
    steps = np.linalg.lstsq(prior.basis, (trials.positions - search.centre.position).T)[0]
    lengths = np.linalg.norm(steps, axis=0)
    lengths[lengths == 0] = search.radius  # Only an integer has moved.
    best = trials[trials.logp.argmax()]
    history = *search.logp_history, max(best.logp, search.logp)
    if best.logp <= search.logp:
        radius = max(min(search.radius, lengths.min()) / 2, 1e-12)
        return _plan_step(replace(search, radius=radius, logp_history=history), context)
    # Down a funnel the density rises without end, but the mass does not.
    cheap = LocalModel(prior, best, Spline.linear(np.zeros((best.inputs.size, best.outputs.size))))
    mass = best.logp + log_volume(cheap.factor(np.zeros(len(steps)), 1.0))
    if mass < search.best_log_mass - _FUNNEL:
        return stop_climbing(search, context)
    radius = max(1.5 * lengths[trials.logp.argmax()], search.radius / 3)
    search = replace(search, centre=best, goal=best.position, radius=radius, logp_history=history)
    return _update_slopes(replace(search, best_log_mass=max(mass, search.best_log_mass)), context)


def _update_slopes(search: LocalSearch, context: SearchContext) -> LocalSearch:
    """Return the search with slopes at its new centre, or set to ask for finite differences."""
    prior = context.prior
    centre = search.centre
    if has_residuals(prior, centre) and not len(search.path):
        return _plan_step(search, context)
    if context.uses_jacobian and centre.jacobian is not None:
        gradient = jacobian_slopes(prior, centre) @ by_outputs(prior, centre)
        return _with_gradient(search, gradient, context)
    return replace(search, stage=Stage.DIFFERENCES)


def _with_gradient(search: LocalSearch, gradient: Array, context: SearchContext) -> LocalSearch:
    """Return the search with its centre and `gradient` added to the path, and its step planned."""
    path = np.array([*search.path, context.prior.features(search.centre.inputs)])
    gradients = np.array([*search.gradients, np.nan_to_num(gradient)])
    return _plan_step(replace(search, path=path, gradients=gradients), context)


def _plan_step(search: LocalSearch, context: SearchContext) -> LocalSearch:
    """Return the search set to step again, or stopped if it has stalled or expects no gain."""
    model = _model(search, context)
    step, gain = model.best_step(3 * max(1.0, search.radius))
    factor = model.factor(step if gain < len(step) else 0 * step, search.radius)
    goal = search.centre.position
    if len(search.logp_history) == 1 or len(context.good_runs) <= context.prior.n_features:
        gain = np.inf  # The model has yet to be tried.
    elif len(search.path):  # BFGS can promise too little, especially in a curved valley.
        gain = max(gain, search.logp_history[-1] - search.logp_history[-2])
    else:
        goal = model.positions(step)
        gain = max(gain, _other_level(search, model)[1])
    search = replace(search, stage=Stage.STEP, factor=factor, goal=goal, gain=gain)
    has_stalled = search.recent_gain < _NEGLIGIBLE_GAIN / 5 or len(search.logp_history) > _MAX_STEPS
    return stop_climbing(search, context) if gain < _NEGLIGIBLE_GAIN or has_stalled else search


def _start_sampling(search: LocalSearch, context: SearchContext) -> LocalSearch:
    """Return the search set to sample around its optimum, or to await walkers if it need not."""
    return replace(
        search, stage=Stage.SAMPLE if _n_lacking(search, context) else Stage.AWAITS_WALKERS
    )


def _n_lacking(search: LocalSearch, context: SearchContext) -> int:
    """Return how many more runs near the centre the emulator's first fit needs.

    A log-likelihood with no gradient needs enough runs to determine a quadratic.
    """
    d = context.prior.n_features
    is_loglik_only = not (has_residuals(context.prior, search.centre) or context.uses_jacobian)
    n_needed = (d + 1) * (d + 2) // 2 + 3 if is_loglik_only else d + 4
    return max(0, n_needed - stencils.n_near(search, context.good_runs, context.prior))
