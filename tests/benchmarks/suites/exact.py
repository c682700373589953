"""Exact draws, beside other samplers."""

import math
from functools import partial

import numpy as np

from tests.benchmarks.markdown import cell, duration, paragraph, row, table
from tests.benchmarks.running import Runs
from tests.benchmarks.samplers import SAMPLERS, SETTINGS, scored
from tests.benchmarks.scoring import RIGHT, Score, break_even

COSTS = (1e-4, 1e-2, 1.0)

TIMING = """Overhead is the measured time outside the model, on one core, compilation included
(except for emcee). ESS per second is computed from it, as ESS / (overhead + calls x cost). Medians
are over the runs that are right, or over all if none is. "Right, warned" counts GPHMC's right runs
whose report is not ok."""

COMPARISON = """GPHMC's ESS per second as a multiple of the best peer's at that cost, so below 1 it
loses. The rivals are the peers that are right on most seeds and can use the form: all of them if
there is a gradient, and otherwise those that need none."""


def run(options):
    chosen = {name: sampler for name, sampler in SAMPLERS.items() if name in options.samplers}
    paragraph(SETTINGS)
    paragraph(RIGHT, TIMING)
    if missing := [name for name, sampler in chosen.items() if not sampler.is_installed]:
        paragraph(f"Not installed, so skipped: {', '.join(missing)}.")
    entries = [
        (name, form)
        for name, sampler in chosen.items()
        for form in sampler.forms
        if name not in missing and (name != "gphmc" or form in options.forms)
    ]
    for title, problem in options.problems.items():
        paragraph(f"### {title}, {problem.dimension} parameters")
        compare(measure(problem, entries, options.seeds))


def measure(problem, entries, seeds):
    """Print a row for each (sampler, form), and return their median scores."""
    rates = [f"ESS/s at {duration(cost)}" for cost in COSTS]
    counts = "Right", "Right, warned"
    table("Sampler", "Form", *counts, "Calls", "Overhead (s)", "ESS", "ESS/call", *rates)
    medians = {}
    for name, form in entries:
        runs = Runs(partial(scored, name, problem, form), seeds)
        right = [each for each in runs if each.is_right]
        middle = Score(*np.median(right or runs or [[math.nan] * len(Score._fields)], axis=0))
        medians[name, form] = middle = middle._replace(is_right=2 * len(right) > len(seeds))
        figures = middle.calls, middle.overhead, middle.ess, middle.ess_per_call
        tally = runs.tally(lambda each: each.is_right)
        warned = sum(not each.is_ok for each in right) if name == "gphmc" else "-"
        row(name, form, tally, warned, *figures, *map(middle.ess_per_second, COSTS))
    return medians


def compare(medians):
    ours = {form: middle for (name, form), middle in medians.items() if name == "gphmc"}
    if not 0 < len(ours) < len(medians):
        return
    paragraph(COMPARISON)
    table("Form", *(f"At {duration(cost)}" for cost in COSTS), "GPHMC wins from")
    for form, middle in ours.items():
        rivals = {
            name: theirs
            for (name, needs), theirs in medians.items()
            if name != "gphmc" and theirs.is_right and needs in ("loglik", form)
        }
        if middle.is_right and rivals:
            row(form, *(lead(middle, rivals, cost) for cost in COSTS), threshold(middle, rivals))
        else:
            verdict = "no rival is right" if middle.is_right else "**GPHMC is not right**"
            row(form, *["-"] * len(COSTS), verdict)


def lead(ours, rivals, cost):
    best = max(rivals, key=lambda name: rivals[name].ess_per_second(cost))
    ratio = ours.ess_per_second(cost) / rivals[best].ess_per_second(cost)
    return f"{cell(ratio)} ({best})" if ratio >= 1 else f"**{cell(ratio)}** ({best})"


def threshold(ours, rivals):
    cost = max(break_even(ours, theirs) for theirs in rivals.values())
    return {0: "any cost", math.inf: "**never**"}.get(cost) or f"{duration(cost)} a call"
