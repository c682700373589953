"""The map from the simulator's outputs to the few components that the GP predicts."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.sparse import diags_array
from scipy.special import expit, logit
from sklearn.preprocessing import StandardScaler

from pymc_gphmc.common.types import Array

IDENTITY, LOG, LOGIT = range(3)  # the kinds of link
MOST_NUMBERS = 2**21  # the most output values to work on at once, since each step makes copies
_MAX_COMPONENTS = 200
_MAX_NATS = 1e6  # the most that one output's spread is taken to change the log density
_LINEAR_RANGE = 10.0  # standard deviations of the noise, within which a signed output is linear


class Link(NamedTuple):
    """The transform of each output to the scale on which the GP predicts it.

    `logs` and `odds` hold the columns that are predicted as logarithms and as log odds. `clipped`
    holds the columns whose predictions are cut off at zero.
    """

    logs: Array
    odds: Array
    clipped: Array

    @classmethod
    def of(cls, kinds: Array | int, seen: Array) -> "Link":
        """Return links of these `kinds` (m,), or of one kind.

        An output gets the identity if its link cannot represent the outputs `seen`.
        """
        kinds = kinds * np.choose(kinds, possible_kinds(seen))
        masks = kinds == LOG, kinds == LOGIT, seen.min(axis=0) == 0
        return cls(*map(np.flatnonzero, masks))

    def __call__(self, outputs: Array) -> Array:
        linked = outputs.copy()
        linked[:, self.logs] = np.log(outputs[:, self.logs])
        linked[:, self.odds] = logit(outputs[:, self.odds])
        return linked

    def invert(self, linked: Array) -> Array:
        """Return the outputs that have these `linked` values. `linked` may be overwritten."""
        if len(self.logs) == linked.shape[1]:
            return np.exp(linked)
        if len(self.logs):
            linked[:, self.logs] = np.exp(linked[:, self.logs])
        if len(self.odds):
            linked[:, self.odds] = expit(linked[:, self.odds])
        if len(self.clipped):
            linked[:, self.clipped] = np.maximum(linked[:, self.clipped], 0)
        return linked

    def pullback(self, outputs: Array, by_outputs: Array) -> Array:
        """Return the gradients by the linked outputs, given the gradients by the outputs."""
        if len(self.logs) == outputs.shape[1]:
            return by_outputs * outputs
        by_linked = by_outputs.copy()
        if len(self.logs):
            by_linked[:, self.logs] *= outputs[:, self.logs]
        if len(self.odds):
            by_linked[:, self.odds] *= outputs[:, self.odds] * (1 - outputs[:, self.odds])
        return by_linked


class Compression(NamedTuple):
    """A link for runs from all over the prior: asinh((z - offset) / width) of each output z.

    It is linear within `width` of `offset` and logarithmic beyond, and is defined everywhere.
    Predictions are cut off at `low` and `high`. The methods are those of `Link`.
    """

    offset: Array
    width: Array
    low: Array
    high: Array

    @classmethod
    def of(cls, typical: Array, by_outputs: Array, least: Array, most: Array) -> "Compression":
        """Return the link for outputs whose runs range from `least` to `most` (m,).

        `by_outputs` is the log density's gradient at the `typical` outputs, and is about the
        reciprocal of the noise. An output that is never negative is logged where it exceeds its
        noise. Any other output is compressed only far from its typical value.
        """
        slopes = np.quantile(np.nan_to_num(np.abs(by_outputs)), 0.68, axis=0, method="higher")
        centre = np.median(typical, axis=0)
        size = np.abs(typical).max(axis=0) + 1e-300
        noise = np.clip(1 / slopes, 1e-9 * size, size)
        is_signed = least < 0
        high = np.where(~is_signed & (most <= 1), 1, np.inf)
        width = noise * np.where(is_signed, _LINEAR_RANGE, 1)
        return cls(is_signed * centre, width, np.where(is_signed, -np.inf, 0), high)

    def __call__(self, outputs: Array) -> Array:
        return np.arcsinh((outputs - self.offset) / self.width)

    def invert(self, linked: Array) -> Array:
        return np.clip(self.offset + self.width * np.sinh(linked), self.low, self.high)

    def pullback(self, outputs: Array, by_outputs: Array) -> Array:
        is_free = (outputs > self.low) & (outputs < self.high)
        return is_free * by_outputs * np.sqrt((outputs - self.offset) ** 2 + self.width**2)


def imputed(outputs: Array) -> Array:
    """Return `outputs` (n, m) with each non-finite value replaced by its column's median.

    A good run is finite wherever the model reads it, so only unused values are replaced.
    """
    if (is_finite := np.isfinite(outputs)).all():
        return outputs
    medians = np.ma.median(np.ma.masked_invalid(outputs), axis=0).filled(0)
    return np.where(is_finite, outputs, medians)


def possible_kinds(seen: Array) -> Array:
    """Return a mask (3, m) of the kinds of link that can represent the outputs `seen` (n, m)."""
    is_positive = (seen > 0).all(axis=0)
    return np.array([np.ones_like(is_positive), is_positive, is_positive & (seen < 1).all(axis=0)])


@dataclass(frozen=True)
class OutputMap:
    """A map from outputs to components, which applies the links and then reduces the dimension.

    The components are principal components, scaled so that a unit is about one nat of log density.
    """

    link: Link | Compression
    centre: Array  # (m,)
    reduce: Array  # (m, r)
    expand: Array  # (r, m)

    @classmethod
    def fit(
        cls, link: Link | Compression, outputs: Array, by_outputs: Array, is_typical: Array
    ) -> "OutputMap":
        """Return the map for `outputs` (n, m), after this `link`.

        Each output is weighted by the log density's gradient, `by_outputs`, at the typical runs. If
        there are very many outputs, the components are found from only a few runs.
        """
        if outputs.size > MOST_NUMBERS:
            rows = np.argsort(~is_typical, kind="stable")[: 8 + MOST_NUMBERS // outputs.shape[1]]
            outputs = outputs[rows]
            by_outputs = by_outputs[rows]
            is_typical = is_typical[rows]
        linked = link(outputs)
        centre = np.median(linked[is_typical], axis=0)
        # A sum of squares would underflow in the far tail of a peak, and overflow elsewhere.
        spread = np.hypot.reduce(linked - centre, axis=0, initial=0) / np.sqrt(len(linked))
        varies = spread > np.finfo(float).tiny
        spread = np.where(varies, spread, 1.0)
        slopes = np.nan_to_num(np.abs(link.pullback(outputs, by_outputs)[is_typical]))
        # Outputs that the density ignores may still be reported, so they keep a little weight.
        nats = np.clip(np.quantile(slopes, 0.68, axis=0, method="higher") * spread, 0.05, _MAX_NATS)
        weight = varies * np.nan_to_num(nats / spread)
        _, sizes, axes = np.linalg.svd((linked - centre) * weight, full_matrices=False)
        rank = np.clip(np.sum(sizes > 1e-3 * np.sqrt(len(outputs))), 1, _MAX_COMPONENTS)
        expand = axes[:rank] * np.divide(1, weight, out=np.zeros_like(weight), where=varies)
        return cls(link, centre, (axes[:rank] * weight).T, expand)

    @classmethod
    def standardising(cls, outputs: Array) -> "OutputMap":
        """Return a map whose components are the `outputs` themselves, each with unit variance."""
        scaler = StandardScaler().fit(outputs)
        link = Link(*np.zeros((3, 0), int))
        return cls(link, scaler.mean_, diags_array(1 / scaler.scale_), diags_array(scaler.scale_))

    @property
    def kinds(self) -> Array:
        """Return each output's kind of link (m,)."""
        kinds = np.zeros(len(self.centre), int)
        if isinstance(self.link, Link):
            kinds[self.link.logs] = LOG
            kinds[self.link.odds] = LOGIT
        return kinds

    def __call__(self, outputs: Array) -> Array:
        """Return the components (B, r) of `outputs` (B, m)."""
        parts = np.array_split(outputs, 1 + outputs.size // MOST_NUMBERS)
        return np.concatenate([(self.link(part) - self.centre) @ self.reduce for part in parts])

    def invert(self, components: Array) -> Array:
        """Return the outputs (B, m) that have these `components` (B, r)."""
        return self.link.invert(self.centre + components @ self.expand)

    def pullback(self, outputs: Array, by_outputs: Array) -> Array:
        """Return the gradients by the components (B, r), given those by the outputs (B, m)."""
        return self.link.pullback(outputs, by_outputs) @ self.expand.T

    def push_forward(self, outputs: Array, jacobians: Array) -> Array:
        """Return the components' Jacobians (B, r, k), given those of the outputs (B, m, k)."""
        stretch = self.link.pullback(outputs, np.ones_like(outputs))
        return self.reduce.T @ (jacobians / stretch[..., None])
