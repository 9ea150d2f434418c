"""Every library that the package imports has a lower bound, which is the version that `.ci/lowest` tests."""

import os
import re
import sys
import tomllib
from importlib.metadata import packages_distributions, version
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
# These are required, at versions of their choosing, by Numba and by Dask's distributed.
INDIRECT = {"llvmlite", "cloudpickle", "dask"}


def lower_bounds(*extras):
    texts = PROJECT["dependencies"] + [text for extra in extras for text in PROJECT["optional-dependencies"][extra]]
    return {
        canonicalize_name(requirement.name): Version(clause.version)
        for requirement in map(Requirement, texts)
        for clause in requirement.specifier
        if clause.operator == ">="
    }


def test_every_imported_library_has_a_lower_bound():
    source = "\n".join(path.read_text(encoding="utf-8") for path in (ROOT / "src").rglob("*.py"))
    imported = set(
        re.findall(r"^ *(?:import|from(?= [\w.]+ import )) (\w+)[\w.]*(?: as \w+| import .+)?$", source, re.M)
    )
    libraries, providers = imported - {*sys.stdlib_module_names, *INDIRECT, "earwitness"}, packages_distributions()
    needed = {canonicalize_name(providers.get(library, [library])[0]) for library in libraries}
    assert "numpy" in needed and not needed - lower_bounds("cluster", "gpu", "train").keys()


@pytest.mark.skipif(not os.environ.get("EARWITNESS_LOWEST"), reason="runs under .ci/lowest")
def test_the_lower_bounds_can_be_installed_together():
    bounds = lower_bounds("cluster")
    assert {name: Version(version(name)) for name in bounds} == bounds
