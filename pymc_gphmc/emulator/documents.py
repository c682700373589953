"""Serialise an emulator's hyperparameters, and rebuild the emulator from them and its runs."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from sklearn.gaussian_process.kernels import RBF, ConstantKernel, Matern, WhiteKernel

from pymc_gphmc.common.documents import Document, from_entry, to_entry
from pymc_gphmc.emulator.blocks import Block, BlockEmulator
from pymc_gphmc.emulator.emulator import Emulator, Gate
from pymc_gphmc.emulator.expert import Expert, Hyperparameters
from pymc_gphmc.emulator.fitting import AnyEmulator
from pymc_gphmc.emulator.inputs import InputMap, Warp
from pymc_gphmc.emulator.network import Network
from pymc_gphmc.emulator.outputs import Compression, Link, OutputMap
from pymc_gphmc.emulator.trainer import Design
from pymc_gphmc.emulator.trend import Polynomial
from pymc_gphmc.gp import PolynomialTrend
from pymc_gphmc.mcmc.mixture import Mixture
from pymc_gphmc.runs.run import Runs

# These are the keys under which a file holds the fields of each kind of record.
MIXTURE = "weights", "means", "factors", "in_box"
_EXPERT = "rows", "slack", "size", "radius", "good", "bad", "n_selected", "offsets", "noise"
BLOCK = "inputs", "outputs"
_LINKS = {Link: ("logs", "odds", "clipped"), Compression: ("offset", "width", "low", "high")}
_TRENDS = {
    Polynomial: ("slopes", "hessian"),
    Network: ("layers", "coefficients", "squares", "spread"),
}
_BOUNDS = 1e-12, 1e12  # the limits on a kernel's variances


def describe_emulator(emulator: AnyEmulator) -> Document:
    """Return the emulator's hyperparameters, and its gate or its blocks, as plain data."""
    experts = {"experts": [_describe_expert(expert.hyper) for expert in emulator.experts]}
    if isinstance(emulator, BlockEmulator):
        return experts | {"blocks": [to_entry(block, BLOCK) for block in emulator.blocks]}
    gate = emulator.gate
    return experts | {
        "gate": gate and _describe_inputs(gate.input_map) | to_entry(gate.mixture, MIXTURE)
    }


def rebuild_emulator(entry: Document, runs: Runs) -> AnyEmulator:
    """Return the emulator that `describe_emulator` serialised, conditioned on `runs` again."""
    hypers = list(map(_rebuild_hyperparameters, entry["experts"]))
    if "blocks" in entry:
        blocks = [Block(**from_entry(each, BLOCK)) for each in entry["blocks"]]
        own_runs = [block.of(runs) for block in blocks]
        return BlockEmulator([*map(Expert.conditioned, hypers, own_runs)], blocks)
    gate = entry["gate"] and Gate(
        _rebuild_input_map(entry["gate"]), Mixture(**from_entry(entry["gate"], MIXTURE))
    )
    return Emulator([Expert.conditioned(hyper, runs) for hyper in hypers], gate)


def _describe_expert(hyper: Hyperparameters) -> Document:
    signal = hyper.kernel.k1.k1
    noise = hyper.kernel.k1.k2
    trend = hyper.design.trend
    outputs = hyper.output_map
    return {
        "inputs": _describe_inputs(hyper.input_map),
        "outputs": to_entry(outputs.link, _LINKS[type(outputs.link)])
        | to_entry(outputs, ("centre", "reduce", "expand")),
        "kernel": {
            "matern": isinstance(signal.k2, Matern),
            "variance": signal.k1.constant_value,
            "length_scale": signal.k2.length_scale,
            "noise": noise.noise_level,
            "trend": hyper.kernel.k2.amplitudes,
        },
        "ceiling": hyper.ceiling,
        "trend": trend and to_entry(trend, _TRENDS[type(trend)]),
        **to_entry(hyper, _EXPERT),
    }


def _rebuild_hyperparameters(entry: Document) -> Hyperparameters:
    """Return the hyperparameters that `_describe_expert` serialised."""
    outputs = entry["outputs"]
    kernel = entry["kernel"]
    output_map = OutputMap(
        _record(outputs, _LINKS), outputs["centre"], outputs["reduce"], outputs["expand"]
    )
    trend = entry["trend"] and _record(entry["trend"], _TRENDS)
    family = partial(Matern, nu=2.5) if kernel["matern"] else RBF
    correlation = family(kernel["length_scale"], (1e-2, 1e3))
    signal = ConstantKernel(kernel["variance"], _BOUNDS) * correlation
    return Hyperparameters(
        design=Design(_rebuild_input_map(entry["inputs"]), output_map, trend),
        kernel=signal + WhiteKernel(kernel["noise"], _BOUNDS) + PolynomialTrend(kernel["trend"]),
        ceiling=entry["ceiling"],
        **from_entry(entry, _EXPERT),
    )


def _record(entry: Document, kinds: Mapping[Any, tuple[str, ...]]) -> Any:
    """Return the record in `entry`, which is of the one of these `kinds` whose keys it has."""
    [(kind, keys)] = [(kind, keys) for kind, keys in kinds.items() if keys[0] in entry]
    return kind(**from_entry(entry, keys))


def _describe_inputs(inputs: InputMap) -> Document:
    warp = to_entry(inputs.warp, ("offset", "width"))
    return to_entry(inputs, ("kinds", "centre", "whiten", "axes")) | warp


def _rebuild_input_map(entry: Document) -> InputMap:
    """Return the input map that `_describe_inputs` serialised."""
    warp = Warp(entry["offset"], entry["width"])
    return InputMap(entry["kinds"], warp, entry["centre"], entry["whiten"], entry["axes"])
