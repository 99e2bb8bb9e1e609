"""A build folder: where it came from, and how to run its programs."""

import json
import os
import re
import subprocess
from pathlib import Path
from typing import Any

from ..files import BadInput

DESCRIPTION = "description.json"
COMPILER_NAMES = {"GNU": "g++", "NVIDIA": "nvcc", "Clang": "clang"}


def describe(build: Path) -> dict[str, Any]:
    """The commit and the compilers, from CMake and git, or as `dashboard.pack` wrote them."""
    if (build / DESCRIPTION).exists():
        description: dict[str, Any] = json.loads((build / DESCRIPTION).read_text())
        return description
    if not (build / "CMakeCache.txt").exists():
        raise BadInput(f"{build} is neither a CMake build folder nor one from dashboard.pack")
    return {
        "commit": _commit(Path(cache_entry(build, "CMAKE_HOME_DIRECTORY"))),
        "compiler": _compilers(build),
        "build_type": cache_entry(build, "CMAKE_BUILD_TYPE"),
    }


def cache_entry(build: Path, name: str) -> str:
    found = re.search(rf"^{name}:\w+=(.*)$", (build / "CMakeCache.txt").read_text(), re.MULTILINE)
    return found[1] if found else ""


def environment(build: Path) -> dict[str, str]:
    """The variables under which the build's own package and libraries are the ones found."""
    variables = dict(os.environ)
    for name, folder in (("PYTHONPATH", "python"), ("LD_LIBRARY_PATH", "lib")):
        paths = (str(build.resolve() / folder), variables.get(name))
        variables[name] = os.pathsep.join(filter(None, paths))
    return variables


def _commit(source: Path) -> dict[str, Any]:
    def git(*arguments: str) -> str:
        command = ["git", "-C", str(source), *arguments]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            raise BadInput(f"a run needs its commit, and git says: {done.stderr.strip()}")
        return done.stdout.strip()

    sha, date, subject = git("log", "-1", "--format=%H%n%cI%n%s.").split("\n")
    modified = bool(git("status", "--porcelain", "--untracked-files=no"))
    return {"sha": sha, "date": date, "subject": subject[:-1], "modified": modified}


def _compilers(build: Path) -> str:
    found = {}
    for language in ("CXX", "CUDA", "HIP"):
        for file in sorted(build.glob(f"CMakeFiles/*/CMake{language}Compiler.cmake")):
            facts = dict(re.findall(r'_COMPILER_(ID|VERSION) "(.*)"', file.read_text()))
            name = facts.get("ID", language)
            found[language] = f"{COMPILER_NAMES.get(name, name)} {facts.get('VERSION', '')}"
    return ", ".join(dict.fromkeys(found.values()))
