"""What the package imports is what it asks `pip` for."""

import ast
import re
import sys
import tomllib

from tests.support import ROOT

DISTRIBUTIONS = {"arviz_stats": "arviz-stats", "distributed": "dask", "sklearn": "scikit-learn"}


def imported_modules():
    for path in (ROOT / "pymc_gphmc").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module


def test_every_import_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = project["optional-dependencies"]
    requirements = [*project["dependencies"], *extras["plots"], *extras["dask"]]
    declared = {re.match(r"[\w-]+", requirement)[0] for requirement in requirements}
    packages = {module.partition(".")[0] for module in imported_modules()}
    outside = packages - sys.stdlib_module_names - {"pymc_gphmc"}
    assert {DISTRIBUTIONS.get(package, package) for package in outside} == declared
