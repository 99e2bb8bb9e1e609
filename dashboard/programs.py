"""Running another program for its output."""

import subprocess
from pathlib import Path

from .files import BadInput


def output_of(*command: str | Path, folder: Path | None = None) -> str:
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    except OSError as error:
        raise BadInput(f"{command[0]} cannot run: {error.strerror}") from error
    if done.returncode:
        raise BadInput(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout
