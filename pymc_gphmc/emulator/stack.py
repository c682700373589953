"""Evaluate many small experts of one shape together, since a loop over them would be too slow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from pymc_gphmc.common.types import Array
from pymc_gphmc.emulator.expert import Expert
from pymc_gphmc.emulator.inputs import Warp
from pymc_gphmc.emulator.sphere import Projection
from pymc_gphmc.gp.predictor import Predictor, padded


@dataclass(frozen=True)
class Stack:
    """The arrays of K experts along a first axis, padded to the largest number of outputs."""

    inputs: Array  # (K, d), the columns of each expert's inputs
    outputs: Array  # the columns of all their outputs
    is_real: Array  # (K, m), False for padding
    warp: Warp
    centre: Array  # (K, 1, d)
    whiten: Array  # (K, d, k)
    radius: Array  # (K, 1, 1)
    predictor: Predictor
    offset: Array  # (K, 1, m)
    expand: Array  # (K, r, m)
    gather: csr_array  # sums the experts' K * d partial derivatives into one for each input

    @classmethod
    def of(
        cls, inputs: Sequence[Array], outputs: Sequence[Array], experts: Sequence[Expert]
    ) -> "Stack":
        """Return the stack of `experts`, given the columns of each one's `inputs` and `outputs`."""
        input_maps = [expert.hyper.input_map for expert in experts]
        output_maps = [expert.hyper.output_map for expert in experts]
        columns = np.concatenate(inputs)
        return cls(
            inputs=np.array(inputs),
            outputs=np.concatenate(outputs),
            is_real=padded([np.ones(len(each)) for each in outputs]) > 0,
            warp=Warp(*np.swapaxes([each.warp for each in input_maps], 0, 1)[:, :, None]),
            centre=np.array([each.centre[None] for each in input_maps]),
            whiten=np.array([each.whiten for each in input_maps]),
            radius=np.array([[[expert.hyper.radius]] for expert in experts]),
            predictor=Predictor.stacked([expert.predictor for expert in experts]),
            offset=padded([each.centre[None] for each in output_maps]),
            expand=padded([each.expand for each in output_maps]),
            gather=csr_array((np.ones(len(columns)), (columns, np.arange(len(columns))))),
        )

    def predict(self, inputs: Array) -> tuple[Array, Array, Callable[[Array], Array]]:
        """Return the stack's linked outputs, its log penalty (B,) and its pullback.

        The pullback maps gradients by all the simulator's linked outputs to gradients by its
        inputs.
        """
        own = inputs[:, self.inputs].swapaxes(0, 1)
        projection = Projection.of((self.warp(own) - self.centre) @ self.whiten, self.radius)
        components, to_features = self.predictor(projection.features)
        linked = self.offset + components @ self.expand

        def pullback(by_linked: Array) -> Array:
            cotangent = np.zeros((len(inputs), *self.is_real.shape))
            cotangent[:, self.is_real] = by_linked[:, self.outputs]
            cotangent = cotangent.swapaxes(0, 1) @ self.expand.mT
            slope = projection.pullback(to_features(cotangent))
            slope = (slope @ self.whiten.mT) * self.warp.slope(own)
            by_inputs = np.zeros(inputs.shape)
            summed = self.gather @ slope.mT.reshape(-1, len(inputs))
            by_inputs[:, : self.gather.shape[0]] = summed.T
            return by_inputs

        return linked.swapaxes(0, 1)[:, self.is_real], projection.log_penalty.sum(axis=0), pullback
