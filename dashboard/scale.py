"""Times the site with 1,000 invented runs of every GPU case: its build, and opening each view."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from . import files, synthetic
from .browser import chromium, wait_until_drawn

RUNS = 1000
OPENINGS = 5


def main() -> None:
    suites = list({case["suite"] for case in synthetic.CASES})
    with tempfile.TemporaryDirectory() as scratch, chromium() as browser:
        runs, site = Path(scratch, "runs"), Path(scratch, "site")
        for number in range(RUNS):
            slowdown = 1.05 if number >= RUNS // 2 else 1
            run = synthetic.run(number, slowdown=slowdown, noise=0.02, suites=suites)
            files.write_run(run, runs)

        start = time.perf_counter()
        command = [sys.executable, "-m", "dashboard.build", str(runs), "--output", str(site)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        elapsed = time.perf_counter() - start
        print(f"{RUNS} runs of {len(synthetic.CASES)} cases build in {elapsed:.1f} s")

        for view in ("overview", "history", "compare", "runs"):
            seconds = []
            for _ in range(OPENINGS):
                page = browser.new_page()  # In a context of its own, so nothing is cached.
                start = time.perf_counter()
                page.goto(f"{(site / 'index.html').as_uri()}#view={view}")
                wait_until_drawn(page)
                seconds.append(time.perf_counter() - start)
                page.close()
            median, worst = statistics.median(seconds), max(seconds)
            print(
                f"{view} is fully drawn in {median:.2f} s (the worst of {OPENINGS}: {worst:.2f} s)"
            )


if __name__ == "__main__":
    main()
