"""pyproject.toml declares what the source imports, and nothing else."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions

from helpers import ROOT

WITH_TORCH = {"triton"}
"""Torch's CUDA builds bring the version that they need."""
WITH_JUPYTER = {"IPython"}
"""It is imported only inside a notebook."""
THROUGH_TORCH = {"tensorboard"}
"""It is imported by torch.utils.tensorboard."""


def plain(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def test_the_requirements_are_the_imports():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    optional = project["optional-dependencies"]
    extras = [optional[name] for name in optional.keys() - {"dev", "docs"}]
    declared = {plain(line) for lines in [project["dependencies"], *extras] for line in lines}
    names = {m.partition(".")[0] for p in ROOT.glob("src/**/*.py") for m in imported_modules(p)}
    owners, outside = packages_distributions(), names - {"ramet", *sys.stdlib_module_names}
    owners["vllm"] = ["vllm"]  # It has an environment of its own.
    owners |= {"mlflow": ["mlflow"], "trackio": ["trackio"]}  # Their tests skip without them.
    owners |= {"fla": ["flash-linear-attention"], "causal_conv1d": ["causal-conv1d"]}  # For a GPU.
    imported = {plain(owners[name][0]) for name in outside - WITH_TORCH - WITH_JUPYTER}
    assert imported == declared - THROUGH_TORCH
