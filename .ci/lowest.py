"""Prints the lowest version that pyproject.toml allows of each dependency, extras included, as constraints."""

import tomllib
from itertools import chain
from pathlib import Path

from packaging.requirements import Requirement

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirement in map(Requirement, chain(project["dependencies"], *project["optional-dependencies"].values())):
    lowest = [bound.version for bound in requirement.specifier if bound.operator in (">=", "==")]
    if not lowest:
        raise SystemExit(f"pyproject.toml: give {requirement.name} a lowest version, with >=.")
    print(f"{requirement.name}=={lowest[0]}")
