"""How an anchor climbs: what it asks for at each stage, and what it makes of the answers."""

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
    regressed,
)
from pymc_gphmc.state.local_search import Anchor, Ground, Stage, log_volume

_STRETCHES = 1, 3, 1 / 3  # of the trust region, for each step's trials
_JITTER = 0.05  # the share of a step's gain that its jitter may lose
_NEGLIGIBLE_GAIN = 0.1  # nats
_MAX_STEPS = 80
_MAX_WIDTHS = 5
_FUNNEL = 5.0  # nats of lost mass


def n_wanted(anchor: Anchor, ground: Ground) -> int:
    """The least number of calls with which the anchor can go on."""
    if anchor.stage == Stage.STEP:
        return len(_STRETCHES)
    if anchor.stage == Stage.SAMPLE:
        return max(1, _n_lacking(anchor, ground))
    return max(1, len(stencils.looked_up(anchor, ground)[1])) if anchor.is_running else 0


def positions(anchor: Anchor, n: int, ground: Ground, rng: np.random.Generator) -> Array:
    """Up to `n` positions at which to call."""
    if anchor.stage == Stage.STEP:
        return _trials(anchor, n, ground, rng)
    if anchor.stage == Stage.SAMPLE:
        white = rng.standard_normal((n, anchor.factor.shape[1]))
        return anchor.centre.position + white @ anchor.factor.T
    return stencils.looked_up(anchor, ground)[1][:n]


def advanced(anchor: Anchor, answers: Evaluations, ground: Ground) -> Anchor:
    """The anchor that has learnt the `answers` at its `positions`, of which any may be missing."""
    if not anchor.is_running:
        return replace(anchor, n_around=anchor.n_around + len(answers))
    anchor = replace(anchor, n_calls=anchor.n_calls + len(answers))
    if anchor.stage == Stage.STEP and answers:
        return _stepped(anchor, answers, ground)
    if anchor.stage == Stage.SAMPLE and answers:
        return replace(anchor, stage=Stage.PEAK)
    if anchor.stage in (Stage.STEP, Stage.SAMPLE):
        return anchor
    found, missing = stencils.looked_up(anchor, ground)
    if len(missing):
        return anchor
    if anchor.stage == Stage.VISIT:
        return begun(anchor, found[0], ground)
    if anchor.stage == Stage.DIFFERENCES:
        return _with_gradient(anchor, stencils.gradient(anchor, found, ground.prior), ground)
    factor, has_held, is_flank = stencils.measured(anchor, found, ground.prior)
    anchor = replace(anchor, factor=factor, n_widths=anchor.n_widths + 1)
    if not has_held and anchor.n_widths < _MAX_WIDTHS:
        return anchor
    if is_flank:
        return _linearised(replace(anchor, radius=1.0, heights=anchor.heights[-1:]), ground)
    return _sampling(anchor, ground)


def begun(anchor: Anchor, centre: Evaluation, ground: Ground) -> Anchor:
    """The anchor that sets out from `centre`."""
    if centre.logp == -np.inf:
        return replace(anchor, stage=Stage.ENDED)
    prior = ground.prior
    anchor = replace(anchor, centre=centre, heights=(centre.logp,))
    if not has_residuals(prior, centre):  # A long step would leap into another basin, unawares.
        gaps = cdist(prior.features(centre.inputs[None]), prior.features(ground.runs.inputs))
        spacing = np.quantile(gaps, 0.03, method="higher") or np.inf
        anchor = replace(anchor, radius=min(anchor.radius, 2 * spacing))
    return _linearised(anchor, ground)


def at_top(anchor: Anchor, ground: Ground) -> Anchor:
    """The anchor that climbs no further."""
    if len(anchor.path) and anchor.n_widths < _MAX_WIDTHS:
        return replace(anchor, stage=Stage.WIDTH)
    return _sampling(anchor, ground)


def _model(anchor: Anchor, ground: Ground) -> LocalModel:
    centre = anchor.centre
    if len(anchor.path):
        depth = max(ground.best - centre.logp, 0) + ground.prior.n_features
        return quasi_newton(ground.prior, centre, anchor.path, anchor.gradients, depth)
    has_jacobian = ground.uses_jacobian and centre.jacobian is not None
    return regressed(ground.prior, centre, ground.good_runs, has_jacobian=has_jacobian)


def _trials(anchor: Anchor, n: int, ground: Ground, rng: np.random.Generator) -> Array:
    """Steps of several lengths. Most are jittered, to feed the next regression."""
    model = _model(anchor, ground)
    trials = []
    for index, stretch in enumerate(_STRETCHES[:n]):
        radius = stretch * anchor.radius
        step, gain = replace(model, curvature=model.curvature / stretch).best_step(radius)
        _, curvatures, axes = model.linearised().expand(step)
        temperature = max(0.5, _JITTER * gain / len(step))
        widths = 1 / np.sqrt(curvatures / temperature + 4 * len(step) / radius**2)
        jitter = rng.standard_normal((len(range(index, n, len(_STRETCHES))), len(step)))
        if gain > 0 and (index == 0 or len(anchor.path)):
            jitter[0] = 0
        trials.append(step + (jitter * widths) @ axes.T)
    positions = model.positions(np.concatenate(trials))
    level, gain = _other_level(anchor, model)
    return np.r_[level[None], positions[:-1]] if gain > _NEGLIGIBLE_GAIN else positions


def _other_level(anchor: Anchor, model: LocalModel) -> tuple[Array, float]:
    """A step of an integer, which only a regression can foresee. A neighbour keeps to its level."""
    if anchor.is_neighbour or len(anchor.path):
        return anchor.centre.position, -np.inf
    return model.best_level()


def _stepped(anchor: Anchor, trials: Evaluations, ground: Ground) -> Anchor:
    """Move to the best trial, and make the trust region as long as the step that worked."""
    prior = ground.prior
    steps = np.linalg.lstsq(prior.basis, (trials.positions - anchor.centre.position).T)[0]
    lengths = np.linalg.norm(steps, axis=0)
    lengths[lengths == 0] = anchor.radius  # Only an integer has moved.
    best = trials[trials.logp.argmax()]
    heights = *anchor.heights, max(best.logp, anchor.centre.logp)
    if best.logp <= anchor.centre.logp:
        radius = max(min(anchor.radius, lengths.min()) / 2, 1e-12)
        return _judged(replace(anchor, radius=radius, heights=heights), ground)
    # Down a funnel the density rises without end, but the mass does not.
    still = LocalModel(prior, best, Spline.linear(np.zeros((best.inputs.size, best.outputs.size))))
    mass = best.logp + log_volume(still.factor(np.zeros(len(steps)), 1.0))
    if mass < anchor.heaviest - _FUNNEL:
        return at_top(anchor, ground)
    radius = max(1.5 * lengths[trials.logp.argmax()], anchor.radius / 3)
    anchor = replace(anchor, centre=best, radius=radius, heights=heights)
    return _linearised(replace(anchor, heaviest=max(mass, anchor.heaviest)), ground)


def _linearised(anchor: Anchor, ground: Ground) -> Anchor:
    """Find the slopes at a new centre, or ask for the differences that will give them."""
    prior = ground.prior
    centre = anchor.centre
    if has_residuals(prior, centre) and not len(anchor.path):
        return _judged(anchor, ground)
    if ground.uses_jacobian and centre.jacobian is not None:
        gradient = jacobian_slopes(prior, centre) @ by_outputs(prior, centre)
        return _with_gradient(anchor, gradient, ground)
    return replace(anchor, stage=Stage.DIFFERENCES)


def _with_gradient(anchor: Anchor, gradient: Array, ground: Ground) -> Anchor:
    path = np.array([*anchor.path, ground.prior.features(anchor.centre.inputs)])
    gradients = np.array([*anchor.gradients, np.nan_to_num(gradient)])
    return _judged(replace(anchor, path=path, gradients=gradients), ground)


def _judged(anchor: Anchor, ground: Ground) -> Anchor:
    """Go on stepping, unless the model promises no more or the steps have stalled."""
    model = _model(anchor, ground)
    step, gain = model.best_step(3 * max(1.0, anchor.radius))
    factor = model.factor(step if gain < len(step) else 0 * step, anchor.radius)
    goal = anchor.centre.position
    if len(anchor.heights) == 1 or len(ground.good_runs) <= ground.prior.n_features:
        gain = np.inf  # The model has yet to be tried.
    elif len(anchor.path):  # BFGS can promise too little, and knows nothing of a valley.
        gain = max(gain, anchor.heights[-1] - anchor.heights[-2])
    else:
        goal = model.positions(step)
        gain = max(gain, _other_level(anchor, model)[1])
    anchor = replace(anchor, stage=Stage.STEP, factor=factor, goal=goal, gain=gain)
    has_stalled = anchor.pace < _NEGLIGIBLE_GAIN / 5 or len(anchor.heights) > _MAX_STEPS
    return at_top(anchor, ground) if gain < _NEGLIGIBLE_GAIN or has_stalled else anchor


def _sampling(anchor: Anchor, ground: Ground) -> Anchor:
    return replace(anchor, stage=Stage.SAMPLE if _n_lacking(anchor, ground) else Stage.PEAK)


def _n_lacking(anchor: Anchor, ground: Ground) -> int:
    """How many more runs a first fit needs here: a quadratic's, for a bare log-likelihood."""
    d = ground.prior.n_features
    is_bare = not (has_residuals(ground.prior, anchor.centre) or ground.uses_jacobian)
    n_needed = (d + 1) * (d + 2) // 2 + 3 if is_bare else d + 4
    return max(0, n_needed - stencils.n_near(anchor, ground.good_runs, ground.prior))
