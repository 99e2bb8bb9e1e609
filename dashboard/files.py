"""Reading and writing the JSON files of the dashboard, with only the standard library."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

SCHEMA_VERSION = 1
RESULTS = Path(__file__).with_name("results")
MOST_BYTES = 16 << 20


class BadInput(Exception):
    """Something that the user gave cannot be used. The message says why."""


def read_text(path: Path) -> str:
    """The text of a JSON file in any of JSON's encodings, without its byte-order mark."""
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise BadInput(f"it cannot be read: {error.strerror}") from error
    if len(data) > MOST_BYTES:
        raise BadInput(f"it is larger than the limit of {MOST_BYTES >> 20} MiB")
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        raise BadInput(f"byte {error.start} is not {encoding.upper()} text") from error


def parse(text: str) -> Any:
    """Parses JSON as Google Benchmark writes it.

    That includes bare NaN and Infinity, unescaped control characters, and a counter that repeats
    the key of a built-in field. The built-in field comes first, so the first value is kept.
    """
    if not text.strip():
        raise BadInput("it is empty, as when a benchmark filter matches nothing")
    try:
        return json.loads(text, strict=False, object_pairs_hook=_keep_first)
    except json.JSONDecodeError as error:
        raise BadInput(_syntax_cause(error)) from error
    except (RecursionError, ValueError) as error:
        raise BadInput(f"it is not usable JSON: {error}") from error


def _keep_first(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    merged = dict(pairs)
    if len(merged) < len(pairs):
        merged.update(reversed(pairs))
    return merged


def _syntax_cause(error: json.JSONDecodeError) -> str:
    if not error.doc[error.pos :].strip() or error.msg.startswith("Unterminated string"):
        return f"it is cut off at line {error.lineno}: its writer stopped early"
    if re.fullmatch(r"\d,\d", error.doc[max(error.pos - 2, 0) : error.pos + 1]):
        return f"line {error.lineno} has a decimal comma: run the benchmark in the C locale"
    return f"it is not JSON: {error.msg.lower()} at line {error.lineno}, column {error.colno}"


def write_run(run: dict[str, Any], output: Path) -> Path:
    """Writes a run to a .json file, or into a folder under a name of its own. Never overwrites."""
    text = json.dumps(run, separators=(",", ":"), allow_nan=False) + "\n"
    if output.suffix != ".json":
        parts = (
            re.sub(r"\D", "", run["recorded"])[:14],
            run["commit"]["sha"][:7],
            re.sub(r"[^a-z0-9]+", "-", run["device"]["name"].lower()).strip("-")[:40],
            hashlib.sha256(text.encode()).hexdigest()[:6],
        )
        output /= "-".join(parts) + ".json"
    output.parent.mkdir(parents=True, exist_ok=True)
    with output.open("x", encoding="utf-8") as file:
        file.write(text)
    return output
