"""An emulator's hyperparameters as plain facts, and back. The runs give the rest."""

from functools import partial

from sklearn.gaussian_process.kernels import RBF, ConstantKernel, Matern, WhiteKernel

from pymc_gphmc.common.documents import Document, fields, keys
from pymc_gphmc.emulator.blocks import Block, BlockEmulator
from pymc_gphmc.emulator.ceiling import Ceiling
from pymc_gphmc.emulator.emulator import Emulator, Gate
from pymc_gphmc.emulator.expert import Expert, Hyperparameters
from pymc_gphmc.emulator.fitting import AnyEmulator
from pymc_gphmc.emulator.inputs import InputMap, Warp
from pymc_gphmc.emulator.outputs import Link, OutputMap
from pymc_gphmc.emulator.trend import Trend
from pymc_gphmc.gp import PolynomialTrend
from pymc_gphmc.mcmc.mixture import Mixture
from pymc_gphmc.runs.run import Runs

MIXTURE = "weights", "means", "factors"
_CEILING = "anchors", "height", "reach", "fall"
_EXPERT = "rows", "slack", "size", "radius", "good", "bad", "n_selected", "offsets", "noise"
_BLOCK = "inputs", "outputs"
_TREND = "slopes", "hessian"
_BOUNDS = 1e-12, 1e12


def describe_emulator(emulator: AnyEmulator) -> Document:
    experts = {"experts": [_describe_expert(expert.hyper) for expert in emulator.experts]}
    if isinstance(emulator, BlockEmulator):
        return experts | {"blocks": [fields(block, _BLOCK) for block in emulator.blocks]}
    gate = emulator.gate
    return experts | {
        "gate": gate and _describe_inputs(gate.input_map) | fields(gate.mixture, MIXTURE)
    }


def rebuild_emulator(entry: Document, runs: Runs) -> AnyEmulator:
    hypers = list(map(_hyper, entry["experts"]))
    if "blocks" in entry:
        blocks = [Block(**keys(each, _BLOCK)) for each in entry["blocks"]]
        own_runs = [block.of(runs) for block in blocks]
        return BlockEmulator([*map(Expert.conditioned, hypers, own_runs)], blocks)
    gate = entry["gate"] and Gate(
        _input_map(entry["gate"]), Mixture(**keys(entry["gate"], MIXTURE))
    )
    return Emulator([Expert.conditioned(hyper, runs) for hyper in hypers], gate)


def _describe_expert(hyper: Hyperparameters) -> Document:
    signal, noise, trend = hyper.kernel.k1.k1, hyper.kernel.k1.k2, hyper.kernel.k2
    outputs = hyper.output_map
    return {
        "inputs": _describe_inputs(hyper.input_map),
        "outputs": fields(outputs.link, ("logs", "odds", "clipped"))
        | fields(outputs, ("centre", "reduce", "expand")),
        "kernel": {
            "matern": isinstance(signal.k2, Matern),
            "variance": signal.k1.constant_value,
            "length_scale": signal.k2.length_scale,
            "noise": noise.noise_level,
            "trend": trend.amplitudes,
        },
        "ceiling": fields(hyper.ceiling, _CEILING),
        "trend": hyper.trend and fields(hyper.trend, _TREND),
        **fields(hyper, _EXPERT),
    }


def _hyper(entry: Document) -> Hyperparameters:
    outputs, kernel = entry["outputs"], entry["kernel"]
    link = Link(outputs["logs"], outputs["odds"], outputs["clipped"])
    family = partial(Matern, nu=2.5) if kernel["matern"] else RBF
    signal = ConstantKernel(kernel["variance"], _BOUNDS) * family(
        kernel["length_scale"], (1e-2, 1e3)
    )
    return Hyperparameters(
        input_map=_input_map(entry["inputs"]),
        output_map=OutputMap(link, outputs["centre"], outputs["reduce"], outputs["expand"]),
        kernel=signal + WhiteKernel(kernel["noise"], _BOUNDS) + PolynomialTrend(kernel["trend"]),
        ceiling=Ceiling(**keys(entry["ceiling"], _CEILING)),
        trend=entry["trend"] and Trend(**keys(entry["trend"], _TREND)),
        **keys(entry, _EXPERT),
    )


def _describe_inputs(inputs: InputMap) -> Document:
    return fields(inputs, ("kinds", "centre", "whiten", "axes")) | fields(
        inputs.warp, ("offset", "width")
    )


def _input_map(entry: Document) -> InputMap:
    warp = Warp(entry["offset"], entry["width"])
    return InputMap(entry["kinds"], warp, entry["centre"], entry["whiten"], entry["axes"])
