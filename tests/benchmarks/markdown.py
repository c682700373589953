"""Print Markdown as results arrive, so that a run that is cut off is still of use."""

import math
import textwrap
from numbers import Real

import numpy as np


def heading(title):
    print(f"\n## {title}", flush=True)


def paragraph(*texts):
    words = " ".join(texts).split()
    print("\n" + textwrap.fill(" ".join(words), 100, break_on_hyphens=False), flush=True)


def table(*columns):
    """Print a table's head. Its rows follow through `row`."""
    print()
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells):
    print("| " + " | ".join(map(cell, cells)) + " |", flush=True)


def cell(value):
    """Three significant figures, or a whole number; a dash for what was not measured."""
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "**no**"
    if not isinstance(value, Real):
        return str(value)
    if not math.isfinite(value):
        return "-"
    if abs(value) >= 100:
        return f"{value:,.0f}"
    return np.format_float_positional(float(value), 3, fractional=False, trim="-")


def duration(seconds):
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if seconds >= size:
            return f"{cell(seconds / size)} {unit}"
    return f"{cell(seconds * 1e6)} µs"
