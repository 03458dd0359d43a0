"""Generates the tables and plots of the docs from the records in `results`."""

import re
from pathlib import Path

from torchflow.benchmarks import find_tasks
from torchflow.benchmarks.records import Record, load_records
from torchflow.benchmarks.tables import (
    compute_min_speedup,
    format_report,
    format_size,
    format_speedup,
    join_rows,
)

RESULTS = Path(__file__).with_name("results")
DOCS = Path(__file__).parents[1] / "docs"
SECTION = re.compile(r"(<!-- results (\S+): (.*?) -->\n).*?(<!-- end -->)", re.DOTALL)


def load_tasks(names: str) -> dict[str, list[Record]]:
    """Return the records of the space-separated topics and tasks, where there are any."""
    tasks = {name: load_records(RESULTS / f"{name}.json") for name in find_tasks(*names.split())}
    return {name: records for name, records in tasks.items() if records}


def summarize_records(records: list[Record]) -> list[str]:
    """Return the cells for the input count, the mean speedup and the worst one."""
    if not (compared := [each for each in records if compute_min_speedup(each)]):
        return [str(len(records)), "no baseline", ""]
    worst = min(compared, key=lambda record: compute_min_speedup(record) or 0)
    worst_cell = f"{format_speedup([worst])} ({worst['input']}, {format_size(worst['size'])})"
    return [str(len(records)), format_speedup(compared), worst_cell]


def format_summary(tasks: dict[str, list[Record]]) -> str:
    """Return a row for each task: its mean and worst speedup over all recorded inputs."""
    text = join_rows([["task", "inputs", "mean speedup", "worst"], ["---", "---:", "---:", "---"]])
    for name, records in tasks.items():
        link = f"[`{name}`](../benchmarks/results/{name}.md)"
        text += f"| {link} " + join_rows([summarize_records(records)])
    return text


def format_headline(names: list[str]) -> str:
    """Return the mean and the worst speedup over all recorded inputs of several tasks."""
    records = [each for records in load_tasks(" ".join(names)).values() for each in records]
    return join_rows([[" ".join(names), *summarize_records(records)]])


def replace_sections(page: str) -> str:
    """Fill each `<!-- results NAME: TASK... -->` section with a plot and a summary."""

    def format_section(match: re.Match[str]) -> str:
        plot = f"![Speedups over the fastest baseline](images/performance-{match[2]}.png)"
        return f"{match[1]}{plot}\n\n{format_summary(load_tasks(match[3]))}\n{match[4]}"

    return SECTION.sub(format_section, page)


def update_docs() -> None:
    from torchflow.benchmarks.plots import plot_speedups

    page = DOCS / "performance.md"
    page.write_text(text := replace_sections(page.read_text()))
    for _, name, tasks, _ in SECTION.findall(text):
        plot_speedups(load_tasks(tasks), DOCS / "images" / f"performance-{name}.png")
    for name, task in find_tasks().items():
        if records := load_records(RESULTS / f"{name}.json"):
            (RESULTS / f"{name}.md").write_text(format_report(name, task.summary, records))
