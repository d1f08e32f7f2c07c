"""Times writing the report of a scripted run, and opening it in Chromium.

    python scripts/bench_report.py --problems 250 --rounds 25 --ideas 4 --variants 4

Prints one JSON object, and ends with status 1 if the page took 3 s or more to open.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.report.html.browser import CHROMIUM, open_browser, settle
from tests.report.html.scripted import write_search

LIMIT_S = 3
STARTING_S = 3


def browser_cpu_s() -> float:
    """Of all its processes. Other work on the machine adds far less to this than to the time on the clock."""
    total = 0.0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:2])
    return total


def time_browser(report: Path) -> dict:
    """In a new browser, once it has started. Open means that the overview and the first tree are painted."""
    with open_browser() as browser:
        page = browser.new_page(viewport={"width": 1280, "height": 900})
        page.goto("data:text/html,<main aria-busy=false>Ready")
        settle(page)
        time.sleep(STARTING_S)
        cpu_s, started = browser_cpu_s(), time.perf_counter()
        page.goto(report.as_uri())
        settle(page)
        opened, cpu_s = time.perf_counter(), browser_cpu_s() - cpu_s
        page.locator("#problem .lead a, .chip").first.dispatch_event("click")
        page.wait_for_selector("dialog[open]")
        settle(page)
        clicked = time.perf_counter()
        seconds = {"open_s": opened - started, "open_cpu_s": cpu_s, "attempt_s": clicked - opened}
        return seconds | {"left_out": page.locator("#left-out li").all_text_contents()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"problems": 250, "rounds": 25, "ideas": 4, "variants": 4, "lines": 100, "opens": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    if CHROMIUM is None:
        parser.error("there is no chromium on PATH")
    with tempfile.TemporaryDirectory() as folder:
        run_dir, report = Path(folder), Path(folder) / "report.html"
        write_search(run_dir, args.problems, args.rounds, args.ideas, args.variants, lines=args.lines)
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "rlkernel", "report", f"run_dir={run_dir}"], check=True, stdout=2)
        write_s, usage = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
        opens = [time_browser(report) for _ in range(args.opens)]
        result = {
            "data": "scripted",
            "attempts": args.problems * args.rounds * args.ideas * args.variants,
            "journal_mb": round((run_dir / "journal.sqlite").stat().st_size / 1e6),
            "write_s": round(write_s, 1),
            "write_cpu_s": round(usage.ru_utime + usage.ru_stime, 1),
            "write_peak_mb": round(usage.ru_maxrss / 1e3),
            "page_mb": round(report.stat().st_size / 1e6, 1),
            **{key: [round(one[key], 2) for one in opens] for key in ("open_s", "open_cpu_s", "attempt_s")},
            "load_average": round(psutil.getloadavg()[0], 1),
            "left_out": opens[0]["left_out"],
        }
    print(json.dumps(result))
    return int(statistics.median(one["open_s"] for one in opens) >= LIMIT_S)


if __name__ == "__main__":
    sys.exit(main())
