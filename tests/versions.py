"""Prints this environment's versions. With `lowest`, fails unless each is the floor that pyproject.toml declares."""

import platform
import sys
from importlib.metadata import PackageNotFoundError, metadata, version

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version


def ranges():
    """The name, installed version and floor of each requirement that has a floor."""
    project = metadata("headrace")
    declared = {"python": SpecifierSet(project["Requires-Python"])}
    declared |= {each.name: each.specifier for each in map(Requirement, project.get_all("Requires-Dist"))}
    for name, specifiers in declared.items():
        for floor in (each.version for each in specifiers if each.operator == ">="):
            try:
                yield name, platform.python_version() if name == "python" else version(name), floor
            except PackageNotFoundError:
                print(f"{name}: not installed")


def is_at(installed, floor):
    digits = Version(floor).release
    return Version(installed).release[: len(digits)] == digits


if __name__ == "__main__":
    found = list(ranges())
    print(", ".join(f"{name} {installed}" for name, installed, _ in found))
    above = [name for name, installed, floor in found if not is_at(installed, floor)]
    if sys.argv[1] == "lowest" and above:
        sys.exit(f"not at their floors: {', '.join(above)}")
