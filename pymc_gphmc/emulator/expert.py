"""An expert: one local GP, with guards that keep it safe far from its runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.stats import chi
from sklearn.gaussian_process.kernels import Kernel

from pymc_gphmc.common.types import Array
from pymc_gphmc.emulator.classifier import fit_classifier, log_chance, log_chance_gradient
from pymc_gphmc.emulator.inputs import InputMap
from pymc_gphmc.emulator.network import Network
from pymc_gphmc.emulator.outputs import OutputMap, imputed
from pymc_gphmc.emulator.sphere import Projection
from pymc_gphmc.emulator.trainer import Design, train
from pymc_gphmc.gp import GradientGPR, Predictor
from pymc_gphmc.runs.run import Runs


class Prediction(NamedTuple):
    """An emulator's prediction at B rows of inputs.

    Attributes
    ----------
    outputs : ndarray of shape (B, m)
    ceiling : ndarray of shape (B,)
        The highest log-likelihood that these outputs can be trusted to give.
    log_penalty : ndarray of shape (B,)
        A term that lowers the log density among failures, and far from all runs.
    pullback : callable
        Takes the log-likelihood's gradient with respect to the outputs (B, m). Returns the gradient
        (B, d) with respect to the inputs, with that of the penalty included.
    """

    outputs: Array
    ceiling: Array
    log_penalty: Array
    pullback: Callable[[Array], Array]


class Hyperparameters(NamedTuple):
    """All the choices made in fitting an expert, from which the runs can rebuild that expert."""

    design: Design
    kernel: Kernel
    rows: Array  # the indices of the runs that the regression learns from
    nugget: Array  # the standard deviation, in nats, by which the fit may miss each of those runs
    size: int  # Gradients are added while values and gradient entries number no more than this.
    radius: float  # the sphere's radius, in the units of the features
    ceiling: float  # the highest log-likelihood that may be predicted
    good: Array = np.empty(0, int)  # rows that the failure classifier takes as good
    bad: Array = np.empty(0, int)  # the rows that it learns as failures or cliffs
    n_selected: int = 0  # how many rows there were when the kernel and the scales were chosen
    offsets: Array | None = None  # the log of a noisy likelihood's mean, less the mean of its log
    noise: float = 0.0  # a noisy log-likelihood's standard deviation over the posterior, in nats

    def regression(self, runs: Runs) -> GradientGPR:
        """Return the GP conditioned on its rows of `runs`, with no tuning."""
        offsets = 0.0 if self.offsets is None else self.offsets
        runs = runs.take(self.rows)
        return train(self.design, runs, self.nugget, self.kernel, size=self.size, offsets=offsets)

    @property
    def input_map(self) -> InputMap:
        return self.design.input_map

    @property
    def output_map(self) -> OutputMap:
        return self.design.output_map

    @property
    def network(self) -> Network | None:
        """Return the trend, if it is a network."""
        return self.design.trend if isinstance(self.design.trend, Network) else None

    def classifier(self, runs: Runs) -> Predictor | None:
        """Return the fitted failure classifier, or None if there is no pattern of failures."""
        if not len(self.bad):
            return None
        rows = np.union1d(self.good, self.bad)
        features = self.input_map(runs.take(rows).inputs)
        are_lost_jobs = all(run.has_failed_elsewhere for run in runs.take(self.bad))
        return fit_classifier(features, np.isin(rows, self.good), are_lost_jobs=are_lost_jobs)


@dataclass(frozen=True)
class Expert:
    """One local GP with its guards, which maps inputs -> features -> components -> outputs.

    Outside the sphere of a `Projection`, heavy tails replace the GP. Inside the sphere, the ceiling
    bounds the log-likelihood, and the failure classifier lowers the density among failures. Only
    uncertainties need `gp`, whose size is quadratic in the number of runs.
    """

    hyper: Hyperparameters
    predictor: Predictor
    classifier: Predictor | None
    gp: GradientGPR | None

    @classmethod
    def conditioned(cls, hyper: Hyperparameters, runs: Runs) -> "Expert":
        """Return the expert that has these hyperparameters and is conditioned on `runs`."""
        gp = hyper.regression(runs)
        return cls(hyper, gp.predictor(), hyper.classifier(runs), gp)

    def with_hyper(self, **changes: Any) -> "Expert":
        """Return a copy with other hyperparameters, on which its regression must not depend."""
        return replace(self, hyper=self.hyper._replace(**changes))

    def with_variance(self, runs: Runs) -> "Expert":
        """Return a copy that can give uncertainties, by rebuilding `gp` if it was dropped."""
        return replace(self, gp=self.gp or self.hyper.regression(runs))

    def without(self, rows: Array, runs: Runs) -> "Expert":
        """Return a copy whose regression leaves out these `rows`, with the same hyperparameters."""
        hyper = self.hyper
        kept = ~np.isin(hyper.rows, rows)
        kept[-1] |= not kept.any()  # A GP needs a run.
        offsets = None if hyper.offsets is None else hyper.offsets[kept]
        hyper = hyper._replace(rows=hyper.rows[kept], nugget=hyper.nugget[kept], offsets=offsets)
        return Expert.conditioned(hyper, runs)

    def with_tight_sphere(self, runs: Runs) -> "Expert":
        """Return a copy whose sphere is shrunk to hold just the posterior and low-nugget runs."""
        features = self.hyper.input_map(self._low_nugget_runs(runs).inputs)
        radius = np.linalg.norm(features, axis=1).max(initial=chi.isf(1e-4, features.shape[1]))
        return self.with_hyper(radius=min(radius, self.hyper.radius))

    def predict(self, inputs: Array) -> Prediction:
        """Return the prediction at `inputs` (B, d), with its guards and its pullback."""
        hyper = self.hyper
        classifier = self.classifier
        projection = self._projection(inputs)
        features = projection.features
        log_penalty = projection.log_penalty
        axes = hyper.input_map.axes
        components, to_features = self.predictor(features @ axes)
        if trend := hyper.design.trend:
            mean, through_trend = trend(features)
            components += mean
        outputs = hyper.output_map.invert(components)
        if classifier is not None:
            log_penalty += log_chance(classifier, features)

        def pullback(by_outputs: Array) -> Array:
            by_components = hyper.output_map.pullback(outputs, by_outputs)
            slope = to_features(by_components) @ axes.T
            if trend:
                slope += through_trend(by_components)
            if classifier is not None:
                slope += log_chance_gradient(classifier, features)
            return hyper.input_map.pullback(inputs, projection.pullback(slope))

        return Prediction(outputs, np.full(len(inputs), hyper.ceiling), log_penalty, pullback)

    def uncertainty(self, inputs: Array) -> Array:
        """Return the standard deviation (B,) of the emulated log-likelihood, in nats."""
        # A trajectory that diverges may end at inputs that have overflowed.
        features = np.nan_to_num(self._projection(inputs).features, posinf=0, neginf=0)
        assert self.gp is not None
        return uncertainty_at(features, self.hyper.design, self.gp)

    def output_std(self, inputs: Array, runs: Runs) -> Array:
        """Return the standard deviation (B, m) of each predicted output.

        The outputs share a kernel, so each output gets the amplitude that fits it best. The
        residuals at the runs with the smallest nuggets are added in quadrature, because they show
        what is lost to the nugget and to dropped components.
        """
        assert self.gp is not None
        hyper = self.hyper
        outputs = self.predict(inputs).outputs
        features = np.nan_to_num(hyper.input_map(inputs))
        std = np.hypot(
            _latent_std(features, hyper.design, self.gp), np.sqrt(hyper.kernel.k1.k2.noise_level)
        )
        innovations = self.gp.L_.T @ self.gp.alpha_ @ hyper.output_map.expand
        linked = np.outer(std, np.sqrt(np.mean(innovations**2, axis=0)))
        own = self._low_nugget_runs(runs)
        link = hyper.output_map.link
        residuals = link(imputed(own.outputs)) - link(self.predict(own.inputs).outputs)
        linked = np.hypot(linked, np.sqrt(np.mean(residuals**2, axis=0)))
        return np.abs(link.pullback(outputs, linked))

    def covariance(self, inputs: Array) -> Array:
        """Return the covariance (B, B) of the log-likelihood's errors, in squared nats."""
        assert self.gp is not None
        features = self._projection(inputs).features
        covariance = self.gp.latent_cov(features @ self.hyper.input_map.axes)
        errors = _trend_errors(features, self.hyper.design)
        return _nats_per_unit(self.gp) ** 2 * covariance + errors @ errors.T

    def _low_nugget_runs(self, runs: Runs) -> Runs:
        """Return the training runs whose nugget is at most the median."""
        return runs.take(self.hyper.rows[self.hyper.nugget <= np.median(self.hyper.nugget)])

    def _projection(self, inputs: Array) -> Projection:
        """Return the features of `inputs`, with any outside the sphere projected onto it."""
        return Projection.of(self.hyper.input_map(inputs), self.hyper.radius)


@dataclass(frozen=True)
class Experts:
    """The base class of the emulators, with the methods that treat every expert alike."""

    experts: Sequence[Expert]

    @property
    def noise(self) -> float:
        """Return the largest fitted standard deviation of a stochastic log-likelihood, in nats."""
        return max(expert.hyper.noise for expert in self.experts)

    @property
    def has_network(self) -> bool:
        """Return whether the trend is learnt, in which case one expert serves all the modes."""
        return self.experts[0].hyper.network is not None

    def seen_by_each(self, runs: Runs) -> list[Runs]:
        """Return, for each expert, the runs with the inputs and outputs that the expert uses."""
        return [runs] * len(self.experts)

    def without_classifier(self) -> Self:
        """Return a copy with no failure classifiers, as if no call had failed."""
        return replace(self, experts=[replace(expert, classifier=None) for expert in self.experts])

    def with_tight_sphere(self, runs: Runs) -> Self:
        """Return a copy with each sphere shrunk, as by `Expert.with_tight_sphere`."""
        return replace(
            self, experts=[*map(Expert.with_tight_sphere, self.experts, self.seen_by_each(runs))]
        )

    def without(self, rows: Array, runs: Runs) -> Self:
        """Return a copy whose regressions leave out these `rows` of `runs`."""
        pairs = zip(self.experts, self.seen_by_each(runs), strict=True)
        return replace(self, experts=[expert.without(rows, own) for expert, own in pairs])

    def with_variance(self, runs: Runs) -> Self:
        """Return a copy that can give uncertainties again, from the runs that it was fitted to."""
        return replace(
            self, experts=[*map(Expert.with_variance, self.experts, self.seen_by_each(runs))]
        )

    def without_variance(self) -> Self:
        """Return a copy that predicts the same in far less memory, but gives no uncertainties."""
        return replace(self, experts=[replace(expert, gp=None) for expert in self.experts])


def uncertainty_at(features: Array, design: Design, gp: GradientGPR) -> Array:
    """Return the standard deviation (B,) of the log-likelihood at `features` (B, k), in nats."""
    std = _latent_std(features, design, gp)
    # Variation outside a subspace looks like noise to the GP, but is the emulator's error.
    if design.input_map.is_subspace:
        std += np.sqrt(gp.kernel_.k1.k2.noise_level)
    return _nats_per_unit(gp) * std


def _latent_std(features: Array, design: Design, gp: GradientGPR) -> Array:
    """Return the standard deviation (B,) of one component, from the GP and the trend together."""
    of_trend = np.linalg.norm(_trend_errors(features, design), axis=1) / _nats_per_unit(gp)
    return np.hypot(gp.latent_std(features @ design.input_map.axes), of_trend)


def _trend_errors(features: Array, design: Design) -> Array:
    """Return a square root (B, p) of the covariance, in squared nats, that a learnt trend adds."""
    trend = design.trend
    return trend.errors(features) if isinstance(trend, Network) else np.zeros((len(features), 0))


def _nats_per_unit(gp: GradientGPR) -> float:
    """Return the factor that turns the GP's standard deviation into the log-likelihood's.

    Each component is scaled to add the same variance to the log-likelihood, so the factor is the
    square root of the number of components.
    """
    return float(np.sqrt(gp.y_train_.shape[1]))
