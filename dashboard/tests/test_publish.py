"""Publishing, against a bare repository."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from dashboard import synthetic
from dashboard.repository import web_address

ROOT = Path(__file__).resolve().parents[2]

# Holds each of the first two pushes until the other has arrived, so that one of them must lose.
MEET = """#!/bin/sh
echo push >>arrivals
for _ in $(seq 600); do [ "$(wc -l <arrivals)" -ge 2 ] && exit 0; sleep 0.1; done
exit 1
"""


def git(folder, *arguments):
    return subprocess.check_output(["git", "-C", folder, *arguments], text=True).strip()


@pytest.fixture
def remote(tmp_path):
    git(tmp_path, "init", "--quiet", "--bare", "remote.git")
    return tmp_path / "remote.git"


@pytest.fixture
def start(tmp_path, remote, write):
    """Starts a publisher of one run in a clone of its own. Every run's file has the same name."""

    def start(number):
        clone = tmp_path / f"clone{number}"
        if not clone.exists():
            git(tmp_path, "clone", "--quiet", remote, clone)
        run = write(f"runs{number}/run.json", synthetic.run(number, suites=["short"]))
        return subprocess.Popen(
            [sys.executable, "-m", "dashboard.publish", run],
            cwd=clone,
            env={**os.environ, "PYTHONPATH": str(ROOT)},
            stderr=subprocess.PIPE,
            text=True,
        )

    return start


def finish(publisher):
    errors = publisher.communicate()[1]
    return publisher.returncode, errors


def hook(remote, script):
    (remote / "hooks/pre-receive").write_text(script)
    (remote / "hooks/pre-receive").chmod(0o755)


@pytest.mark.parametrize("earlier", [[], [0]], ids=["new branch", "existing branch"])
def test_two_publishers_at_once_lose_no_run(remote, start, earlier):
    for number in earlier:
        assert finish(start(number)) == (0, "")
    hook(remote, MEET)
    assert [finish(publisher) for publisher in [start(1), start(2)]] == [(0, "")] * 2
    assert len((remote / "arrivals").read_text().split()) == 3  # The loser pushed again.

    names = git(remote, "ls-tree", "--name-only", "gh-pages:runs").split()
    runs = [json.loads(git(remote, "show", f"gh-pages:runs/{name}")) for name in names]
    subjects = [f"Invented commit {number}" for number in (*earlier, 1, 2)]
    assert sorted(run["commit"]["subject"] for run in runs) == subjects
    page = git(remote, "show", "gh-pages:index.html")
    assert all(subject in page for subject in subjects)


def test_publishing_again_changes_nothing_there_or_in_the_checkout(tmp_path, remote, start):
    assert [finish(start(1)), finish(start(1))] == [(0, "")] * 2
    assert git(remote, "rev-list", "--count", "gh-pages") == "1"
    assert git(tmp_path / "clone1", "status", "--porcelain") == ""


def test_a_refused_push_is_reported(remote, start):
    hook(remote, "#!/bin/sh\necho the branch is protected\nexit 1\n")
    status, errors = finish(start(1))
    assert (status, "the branch is protected" in errors) == (2, True)


@pytest.mark.parametrize(
    ("url", "address"),
    [
        ("https://example.org/us/tilewise.git", "https://example.org/us/tilewise"),
        ("https://me:secret@example.org/us/tilewise/", "https://example.org/us/tilewise"),
        ("git@example.org:us/tilewise.git", "https://example.org/us/tilewise"),
        ("ssh://git@example.org:2222/us/tilewise", "https://example.org/us/tilewise"),
        ("/srv/tilewise.git", ""),
        ("file:///srv/tilewise.git", ""),
    ],
)
def test_links_follow_the_remote_and_leave_out_its_password(remote, monkeypatch, url, address):
    monkeypatch.chdir(remote)
    assert web_address("origin") == ""
    git(remote, "remote", "add", "origin", url)
    assert web_address("origin") == web_address(url) == address
