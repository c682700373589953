"""Measure GPHMC beside its peers, and print the results as Markdown."""

import argparse
import os
import platform
import shlex
import sys
from contextlib import suppress
from importlib import import_module, metadata
from pathlib import Path
from time import perf_counter

from tests.benchmarks.markdown import heading, paragraph
from tests.benchmarks.problems import (
    DEFAULTS,
    FORMS,
    ON_REQUEST,
    POSTERIORS,
    PROBLEMS,
    find_posteriors,
)
from tests.benchmarks.running import prepare_process
from tests.benchmarks.samplers import SAMPLERS

COMMAND = "python -m tests.benchmarks"
SUITES = (
    "exact",
    "paper",
    "audit",
    "evidence",
    "scaling",
    "large",
    "cluster",
    "programs",
    "wells",
    "ridges",
    "population",
    "fields",
    "tolerance",
    "spoiled",
    "noisy",
    "earlier",
    "telling",
    "prediction",
    "trust",
    "calibration",
    "resume",
    "misfit",
    "forecast",
    "sensitivity",
    "worth",
    "changed",
)
PACKAGES = "pymc-gphmc pymc pytensor numpy scipy scikit-learn numba emcee nutpie dask cantera"


def parse(arguments):
    parser = argparse.ArgumentParser(COMMAND, description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="suite", help=f"any of {', '.join(SUITES)}; by default all")
    add("--seeds", nargs="+", type=int, default=[1, 2, 3], help="by default 1 2 3")
    built_in = PROBLEMS | ON_REQUEST
    names = f"any of {', '.join(built_in)}; with --posteriordb also {', '.join(POSTERIORS)}"
    add("--problems", nargs="+", help=names)
    add("--samplers", nargs="+", choices=SAMPLERS, default=list(SAMPLERS))
    add("--forms", nargs="+", choices=FORMS, default=FORMS, help="the forms that GPHMC is given")
    add("--posteriordb", metavar="FOLDER", help="a copy of posteriordb, to add its posteriors")
    add("--pst", metavar="FILE", help="a PEST control file, whose runs `programs` times")
    add("--inputs", nargs="+", type=int, default=[2, 5, 10, 20, 50], help="the sizes in scaling")
    add("--subjects", nargs="+", type=int, default=[10, 100, 300], help="in population")
    add("--cells", nargs="+", type=int, default=[100], help="the sizes in fields")
    priors = "MvNormal", "GP", "whitened"
    add("--priors", nargs="+", choices=priors, default=priors, help="in fields")
    add("--runs", type=int, help="how many random cases, in the suites that draw them")
    add("--time-limit", type=float, default=600, help="seconds for a run in a process of its own")
    options = parser.parse_args(arguments)

    published = find_posteriors(options.posteriordb) if options.posteriordb else {}
    if options.posteriordb and not published:
        parser.error(f"{options.posteriordb} has no posterior_database with a known posterior")
    problems = built_in | published
    for chosen, known in ((options.suites, SUITES), (options.problems or (), problems)):
        if unknown := [name for name in chosen if name not in known]:
            parser.error(f"unknown: {', '.join(unknown)}. Choose from {', '.join(known)}")
    if min(options.inputs) < 2:
        parser.error("--inputs must be 2 or more")
    usual = options.problems or [name for name in DEFAULTS if name in problems]
    for_trust = options.problems or published
    built = {name: problems[name]() for name in {*usual, *for_trust}}
    options.problems = {name: built[name] for name in usual}
    options.posteriors = {name: built[name] for name in for_trust}
    return options


def processor():
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def versions():
    yield f"Python {platform.python_version()}"
    for package in PACKAGES.split():
        with suppress(metadata.PackageNotFoundError):
            yield f"{package} {metadata.version(package)}"


def main(arguments):
    options = parse(arguments)
    prepare_process()
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 1e9
    print(f"```\n{COMMAND} {shlex.join(arguments)}\n```")
    paragraph(
        f"{processor()}, {os.cpu_count()} cores, {memory:.0f} GB, {platform.system()};",
        f"one BLAS thread. {', '.join(versions())}.",
        f"Figures are medians over these seeds: {', '.join(map(str, options.seeds))}.",
    )
    for name in options.suites or SUITES:
        suite, began = import_module(f"tests.benchmarks.suites.{name}"), perf_counter()
        heading(suite.__doc__.rstrip("."))
        suite.run(options)
        paragraph(f"This suite took {perf_counter() - began:,.0f} s.")


if __name__ == "__main__":
    main(sys.argv[1:])
