"""One local Gaussian process, kept safe where it has seen nothing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.stats import chi
from sklearn.gaussian_process.kernels import Kernel

from pymc_gphmc.common.types import Array
from pymc_gphmc.emulator.ceiling import Ceiling
from pymc_gphmc.emulator.classifier import fit_classifier, log_chance, log_chance_gradient
from pymc_gphmc.emulator.inputs import InputMap
from pymc_gphmc.emulator.outputs import OutputMap, imputed
from pymc_gphmc.emulator.sphere import Projection
from pymc_gphmc.emulator.training_set import regress
from pymc_gphmc.emulator.trend import Trend
from pymc_gphmc.gp import GradientGPR, Predictor
from pymc_gphmc.runs.run import Runs


class Prediction(NamedTuple):
    """What an emulator says at B inputs.

    Attributes
    ----------
    outputs : ndarray of shape (B, m)
    ceiling : ndarray of shape (B,)
        The highest log-likelihood that these outputs can be trusted to give.
    log_penalty : ndarray of shape (B,)
        A penalty for lying among failures, or far from all runs.
    pullback : callable
        Takes the log-likelihood's gradient by the outputs (B, m), and each row's weight on
        its ceiling: zero unless it meets it. Returns the gradient (B, d), penalty included.
    """

    outputs: Array
    ceiling: Array
    log_penalty: Array
    pullback: Callable[[Array, Array], Array]


@dataclass(frozen=True)
class Hyperparameters:
    """All that was chosen in fitting an expert. With the runs, it gives that expert again."""

    input_map: InputMap
    output_map: OutputMap
    kernel: Kernel
    rows: Array  # of the runs that the regression learns from
    nugget: Array  # each one's noise
    size: int  # of its values and gradient entries together, at most
    radius: float
    ceiling: Ceiling
    good: Array  # the rows that the classifier learns from, on either side
    bad: Array
    n_selected: int  # how many rows there were when the kernel and the scales were chosen
    trend: Trend | None = None  # the prior mean
    offsets: Array | None = None  # from the mean of a noisy log-likelihood to the log of the mean
    noise: float = 0.0  # its standard deviation over the posterior, in nats

    def regression(self, runs: Runs) -> GradientGPR:
        gp, maps = GradientGPR(self.kernel, optimizer=None), (self.input_map, self.output_map)
        runs = runs.take(self.rows)
        return regress(gp, runs, maps, self.nugget, self.size, self.offsets, self.trend)

    @property
    def is_in_subspace(self) -> bool:
        return self.input_map.axes.shape[1] < len(self.input_map.axes)

    def classifier(self, runs: Runs) -> Predictor | None:
        if not len(self.bad):
            return None
        rows = np.union1d(self.good, self.bad)
        features = self.input_map(runs.take(rows).inputs)
        are_lost_jobs = all(run.is_lost for run in runs.take(self.bad))
        return fit_classifier(features, np.isin(rows, self.good), are_lost_jobs=are_lost_jobs)


@dataclass(frozen=True)
class Expert:
    """inputs -> features -> Gaussian-process mean -> outputs.

    Within the sphere of a `Projection`, a ceiling holds down the gaps in the data and the
    classifier fences off failures. Only uncertainties need `gp`, whose memory is quadratic.
    """

    hyper: Hyperparameters
    predictor: Predictor
    classifier: Predictor | None
    gp: GradientGPR | None

    @classmethod
    def conditioned(cls, hyper: Hyperparameters, runs: Runs) -> "Expert":
        gp = hyper.regression(runs)
        return cls(hyper, gp.predictor(), hyper.classifier(runs), gp)

    def with_variance(self, runs: Runs) -> "Expert":
        return replace(self, gp=self.gp or self.hyper.regression(runs))

    def without(self, rows: Array, runs: Runs) -> "Expert":
        """As if those runs had never been made, but for the hyperparameters."""
        hyper, kept = self.hyper, ~np.isin(self.hyper.rows, rows)
        offsets = None if hyper.offsets is None else hyper.offsets[kept]
        hyper = replace(hyper, rows=hyper.rows[kept], nugget=hyper.nugget[kept], offsets=offsets)
        return Expert.conditioned(hyper, runs)

    def confined(self, runs: Runs) -> "Expert":
        """With a sphere that holds no more than the posterior and the runs that it follows best."""
        features = self.hyper.input_map(self._closest(runs).inputs)
        radius = np.linalg.norm(features, axis=1).max(initial=chi.isf(1e-4, features.shape[1]))
        return replace(self, hyper=replace(self.hyper, radius=min(radius, self.hyper.radius)))

    def extrapolating(self, factor: float) -> "Expert":
        """With guards that stand further out, by this `factor`."""
        ceiling = replace(self.hyper.ceiling, reach=factor * self.hyper.ceiling.reach)
        hyper = replace(self.hyper, radius=factor * self.hyper.radius, ceiling=ceiling)
        return replace(self, hyper=hyper)

    def predict(self, inputs: Array) -> Prediction:
        hyper, classifier, projection = self.hyper, self.classifier, self._projected(inputs)
        features, log_penalty, axes = (
            projection.features,
            projection.log_penalty,
            hyper.input_map.axes,
        )
        components, to_features = self.predictor(features @ axes)
        outputs = hyper.output_map.invert(
            components + (hyper.trend(features) if hyper.trend else 0)
        )
        if classifier is not None:
            log_penalty += log_chance(classifier, features)

        def pullback(by_outputs: Array, on_ceiling: Array) -> Array:
            by_components = hyper.output_map.pullback(outputs, by_outputs)
            slope = to_features(by_components) @ axes.T
            if hyper.trend:
                slope += hyper.trend.pullback(features, by_components)
            if (rows := on_ceiling > 0).any():
                slope[rows] = on_ceiling[rows, None] * hyper.ceiling.gradient(features[rows])
            if classifier is not None:
                slope += log_chance_gradient(classifier, features)
            return hyper.input_map.pullback(inputs, projection.pullback(slope))

        return Prediction(outputs, hyper.ceiling(features), log_penalty, pullback)

    def uncertainty(self, inputs: Array) -> Array:
        """The log-likelihood's standard deviation (B,) in nats."""
        assert self.gp is not None
        # A trajectory that diverges may end at inputs that have overflowed.
        features = np.nan_to_num(self._projected(inputs).features, posinf=0, neginf=0)
        std = self.gp.latent_std(features @ self.hyper.input_map.axes)
        if self.hyper.is_in_subspace:  # What lies outside it looks like noise, but is error.
            std += np.sqrt(self.hyper.kernel.k1.k2.noise_level)
        return nats_per_unit(self.gp) * std

    def spread(self, inputs: Array, runs: Runs) -> Array:
        """Each output's standard deviation (B, m).

        The outputs share a kernel, so each gets the amplitude that fits it best. To that comes what
        the fit leaves of its own closest runs, which is lost to slack and to dropped components.
        """
        assert self.gp is not None
        hyper, outputs = self.hyper, self.predict(inputs).outputs
        features = np.nan_to_num(hyper.input_map(inputs)) @ hyper.input_map.axes
        std = np.hypot(self.gp.latent_std(features), np.sqrt(hyper.kernel.k1.k2.noise_level))
        innovations = self.gp.L_.T @ self.gp.alpha_ @ hyper.output_map.expand
        linked = np.outer(std, np.sqrt(np.mean(innovations**2, axis=0)))
        own = self._closest(runs)
        link = hyper.output_map.link
        residuals = link(imputed(own.outputs)) - link(self.predict(own.inputs).outputs)
        linked = np.hypot(linked, np.sqrt(np.mean(residuals**2, axis=0)))
        return np.abs(link.pullback(outputs, linked))

    def covariance(self, inputs: Array) -> Array:
        """The covariance (B, B) of the log-likelihood's errors, in squared nats."""
        assert self.gp is not None
        along_axes = self._projected(inputs).features @ self.hyper.input_map.axes
        return nats_per_unit(self.gp) ** 2 * self.gp.latent_cov(along_axes)

    def _closest(self, runs: Runs) -> Runs:
        """The half of its runs that it has least slack to miss."""
        return runs.take(self.hyper.rows[self.hyper.nugget <= np.median(self.hyper.nugget)])

    def _projected(self, inputs: Array) -> Projection:
        return Projection.of(self.hyper.input_map(inputs), self.hyper.radius)


@dataclass(frozen=True)
class Experts:
    """What an emulator knows from its experts, however it divides the work among them."""

    experts: Sequence[Expert]

    @property
    def noise(self) -> float:
        """The standard deviation of a stochastic simulator's log-likelihood, as it was fitted."""
        return max(expert.hyper.noise for expert in self.experts)

    def seen_by_each(self, runs: Runs) -> list[Runs]:
        """The runs as each expert sees them."""
        return [runs] * len(self.experts)

    def without_classifier(self) -> Self:
        """The regression alone, as if no call had failed."""
        return replace(self, experts=[replace(expert, classifier=None) for expert in self.experts])

    def confined(self, runs: Runs) -> Self:
        return replace(self, experts=[*map(Expert.confined, self.experts, self.seen_by_each(runs))])

    def without(self, rows: Array, runs: Runs) -> Self:
        pairs = zip(self.experts, self.seen_by_each(runs), strict=True)
        return replace(self, experts=[expert.without(rows, own) for expert, own in pairs])

    def with_variance(self, runs: Runs) -> Self:
        """Undo `without_variance`, given the runs that it was fitted to."""
        return replace(
            self, experts=[*map(Expert.with_variance, self.experts, self.seen_by_each(runs))]
        )

    def without_variance(self) -> Self:
        """The same predictions in far less memory, but no uncertainties."""
        return replace(self, experts=[replace(expert, gp=None) for expert in self.experts])


def nats_per_unit(gp: GradientGPR) -> float:
    """Each output component adds as much to the uncertainty of the log-likelihood."""
    return float(np.sqrt(gp.y_train_.shape[1]))
