"""Adds runs to a Pages branch, and rebuilds the site there from every run that it holds.

The push is never forced. A publisher that loses a race starts again from the winner's commit, so
no run is lost. The checkout, its index and its branches are left as they are.
"""

import argparse
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from . import files, load
from .build import report_refusals, write_site
from .files import BadInput
from .repository import web_address

ATTEMPTS = 12


class Pages:
    """A branch of a remote, edited in a scratch folder through this repository's git."""

    def __init__(self, remote: str, branch: str, scratch: Path) -> None:
        self.remote = remote
        self.reference = f"refs/heads/{branch}"
        self.folder = scratch / "site"
        self.folder.mkdir()
        self._variables = {
            "GIT_AUTHOR_NAME": "Tilewise CI",
            "GIT_COMMITTER_NAME": "Tilewise CI",
            "GIT_AUTHOR_EMAIL": "",
            "GIT_COMMITTER_EMAIL": "",
            **os.environ,
            "GIT_INDEX_FILE": str(scratch / "index"),
        }

    def git(self, *arguments: str, in_site: bool = False) -> str:
        tree = [f"--work-tree={self.folder}"] if in_site else []
        command = ["git", "-c", "core.autocrlf=false", *tree, *arguments]
        done = subprocess.run(command, env=self._variables, capture_output=True, text=True)
        if done.returncode:
            raise BadInput(f"git {arguments[0]} failed: {done.stderr.strip()}")
        return done.stdout.strip()

    def tip(self) -> str:
        """The remote's commit, or nothing before the first publication."""
        return self.git("ls-remote", "--", self.remote, self.reference).partition("\t")[0]

    def check_out(self, tip: str) -> None:
        self.git("fetch", "--no-write-fetch-head", "--refmap=", "--", self.remote, self.reference)
        self.git("read-tree", tip)
        self.git("checkout-index", "--all", in_site=True)
        if not (self.folder / "runs").is_dir():
            raise BadInput(f"{self.reference} holds something else: name a new branch")

    def commit(self, tip: str, message: str) -> str:
        """A commit of the folder on top of `tip`, or `tip` if nothing has changed."""
        self.git("add", "--all", "--force", in_site=True)
        tree = self.git("write-tree")
        if tip and tree == self.git("rev-parse", f"{tip}^{{tree}}"):
            return tip
        return self.git("commit-tree", tree, "-m", message, *(["-p", tip] if tip else []))


def add_runs(found: load.Collection, folder: Path) -> int:
    """Copies the runs that the folder lacks. A name that is taken is never overwritten."""
    folder.mkdir(exist_ok=True)
    new = found.runs.keys() - load.collect([folder]).runs.keys()
    for key in new:
        path = found.paths[key]
        target = folder / f"{path.stem}.json"
        shutil.copyfile(path, target.with_stem(f"{path.stem}-{key}") if target.exists() else target)
    return len(new)


def publish(found: load.Collection, remote: str, branch: str) -> int:
    """Returns how many runs were new."""
    for attempt in range(ATTEMPTS):
        with tempfile.TemporaryDirectory() as scratch:
            pages = Pages(remote, branch, Path(scratch))
            if tip := pages.tip():
                pages.check_out(tip)
            added = add_runs(found, pages.folder / "runs")
            write_site(load.collect([pages.folder / "runs"]), pages.folder, web_address(remote))
            (pages.folder / ".nojekyll").touch()
            commit = pages.commit(tip, f"Publish the dashboard with {added} new runs")
            try:
                pages.git("push", "--", remote, f"{commit}:{pages.reference}")
                return added
            except BadInput:
                time.sleep(random.uniform(0.5, 1 + attempt))
                if pages.tip() == tip:  # No other publisher is the cause.
                    raise
    raise BadInput(f"other publishers were first {ATTEMPTS} times; run this again")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("sources", nargs="*", type=Path, default=[files.RESULTS])
    parser.add_argument("--remote", default="origin", help="a name or a URL (default: origin)")
    parser.add_argument("--branch", default="gh-pages", help="(default: gh-pages)")
    arguments = parser.parse_args()
    found = load.collect(arguments.sources)
    report_refusals(found)
    try:
        if not found.runs:
            raise BadInput("there is no run to publish")
        added = publish(found, arguments.remote, arguments.branch)
    except BadInput as error:
        parser.error(str(error))
    print(f"Published {added} new runs to {arguments.branch}")
    return 1 if found.refused else 0


if __name__ == "__main__":
    sys.exit(main())
