"""Builds the static site from run files and Google Benchmark's JSON.

A file that cannot be read is named, with the cause, here and on the site. The site is built from
the rest, and the exit status is 1.
"""

import argparse
import base64
import json
import string
import sys
from pathlib import Path
from typing import Any

from . import files, load
from .digest import digest
from .files import BadInput
from .repository import web_address

WEB = Path(__file__).with_name("web")
CHART_LIBRARIES = (
    WEB.parents[1] / "build/node_modules/chart.js/dist/chart.min.js",
    Path("/usr/share/javascript/chart.js/chart.min.js"),
)


def write_site(found: load.Collection, output: Path, repository: str = "") -> None:
    """`repository` is the address of the source on the web, if it has one."""
    charts = _chart_library()
    index, parts = digest(found)
    folder = output / "data"
    folder.mkdir(parents=True, exist_ok=True)
    # Parts are scripts, because a page opened from a file may not fetch.
    for name, content in parts.items():
        (folder / f"{name}.part.js").write_text(f'receivePart("{name}",{_json(content)});\n')
    (output / "chart.min.js").write_bytes(charts)
    page = string.Template((WEB / "index.html").read_text(encoding="utf-8")).substitute(
        style=(WEB / "style.css").read_text(encoding="utf-8"),
        modules=_json({"imports": _modules()}),
        index=_json(index | {"repository": repository}),
    )
    (output / "index.html").write_text(page, encoding="utf-8")
    for file in folder.glob("*.part.js"):
        if file.name.removesuffix(".part.js") not in parts:
            file.unlink()


def _chart_library() -> bytes:
    for path in CHART_LIBRARIES:
        if path.exists() and b"Chart.js v3." in (script := path.read_bytes())[:200]:
            return script
    raise BadInput(
        "the site needs Chart.js 3: run `apt-get install libjs-chart.js`, "
        "or `npm install --prefix build chart.js@3.9.1`"
    )


def _json(content: Any) -> str:
    """JSON that cannot close the script element around it."""
    return json.dumps(content, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def _modules() -> dict[str, str]:
    """An import map with the modules inside it, because a page opened from a file may load none."""
    modules = {}
    for path in sorted(WEB.rglob("*.js")):
        name = path.relative_to(WEB).as_posix()
        source = path.read_bytes() + f"//# sourceURL={name}".encode()
        modules[name] = "data:text/javascript;base64," + base64.b64encode(source).decode()
    return modules


def report_refusals(found: load.Collection) -> None:
    for path, cause in found.refused.items():
        print(f"Refused {path}: {cause}", file=sys.stderr)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "sources",
        nargs="*",
        type=Path,
        default=[files.RESULTS],
        help="files and folders (default: dashboard/results)",
    )
    parser.add_argument(
        "--output", type=Path, default=Path("build/site"), help="a folder (default: build/site)"
    )
    parser.add_argument(
        "--remote", default="origin", help="the git remote or URL to link to (default: origin)"
    )
    arguments = parser.parse_args()
    found = load.collect(arguments.sources)
    report_refusals(found)
    try:
        write_site(found, arguments.output, web_address(arguments.remote))
    except (BadInput, OSError) as error:
        parser.error(f"the site cannot be written: {error}")
    print(f"Built {arguments.output / 'index.html'} from {len(found.runs)} runs")
    return 1 if found.refused else 0


if __name__ == "__main__":
    sys.exit(main())
