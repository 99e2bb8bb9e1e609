import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))


@pytest.fixture(scope="session")
def version_1():
    """Never edit this file: it stands for the run files that users already have."""
    return Path(__file__).with_name("version_1.json")


@pytest.fixture
def write(tmp_path):
    """Writes bytes, text, or anything else as JSON."""

    def write(name, content):
        if not isinstance(content, str | bytes):
            content = json.dumps(content, indent=1)
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture(scope="session")
def command():
    def command(name, *arguments):
        words = [sys.executable, "-m", f"dashboard.{name}", *map(str, arguments)]
        return subprocess.run(words, cwd=ROOT, capture_output=True, text=True)

    return command
