import csv
from pathlib import Path

FILE = "p min 3 3\nn 1 4\nn 3 -4\na 1 2 0 3 1\na 2 3 0 9 1\na 1 3 0 9 {}\n"


def read_rows(name):
    return list(csv.DictReader(Path(name).read_text().splitlines()))


def test_outputs(run_json):
    Path("g.min").write_text(FILE.format(5))
    summary = run_json("mincost", "g.min", "--out=f.csv", "--potentials=p.csv", "--plot=g.png")
    assert (summary["value"], summary["bound"], summary["exact"]) == (11, 11, True)
    assert read_rows("f.csv")[2] == {"source": "1", "target": "3", "flow": "1"}
    assert [row["potential"] for row in read_rows("p.csv")] == ["5", "1", "0"]
    assert Path("g.png").stat().st_size > 1000
    assert run_json("mincost", "g.min", "--method=electrical")["rounds"] > 0


def test_batch_isolates_an_infeasible_file(run_cli):
    Path("in").mkdir()
    for index in range(20):
        Path(f"in/{index:02}.min").write_text(FILE.format(5.5 if index == 3 else 2 + index))
    Path("in/07.min").write_text(FILE.format(5).replace("0 9", "0 1"))
    status, _, error = run_cli("batch", "mincost", "in", "--out", "out")
    assert status == 1 and "the nodes {1, 2} supply 4" in error
    rows = read_rows("out/results.csv")
    assert [row["value"] for row in rows[:8]] == ["8", "9", "10", "11.5", "12", "13", "14", ""]


def test_conversion_would_lose_the_costs(run_cli):
    Path("g.min").write_text(FILE.format(5))
    assert run_cli("info", "g.min", "--out", "g.npz")[0] == 1
