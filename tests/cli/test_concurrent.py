import csv
from pathlib import Path

import pytest

NETWORK = """<NUMBER OF NODES> 4
<NUMBER OF LINKS> 5
<FIRST THRU NODE> 4
1 3 90;
3 2 90;
1 40 10;
40 2 20;
40 1 30;"""
TRIPS = "<NUMBER OF ZONES> 3\nOrigin 1\n2 : 4; 3 : 1;"


@pytest.fixture(autouse=True)
def write_files(run_cli):
    Path("net.tntp").write_text(NETWORK)
    Path("trips.tntp").write_text(TRIPS)


def read_rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_directions_zones_and_link_table(run_json):
    summary = run_json("concurrent", "net.tntp", "trips.tntp", "--out=a.csv", "--plot=a.svg")
    assert summary["value"] == pytest.approx(2.5) and summary["gap"] <= 0.01
    assert (summary["directed"], summary["pairs"], summary["sources"]) == (True, 2, 1)
    load = {(row["source"], row["target"]): float(row["load"]) for row in read_rows("a.csv")}
    expected = {("1", "3"): 2.5, ("3", "2"): 0, ("1", "40"): 10, ("40", "2"): 10, ("40", "1"): 0}
    assert load == pytest.approx(expected)
    assert "<svg" in Path("a.svg").read_text()
    summary = run_json("concurrent", "net.tntp", "trips.tntp", "--undirected", "--eps=1e-4")
    assert summary["value"] == pytest.approx(5) and summary["gap"] <= 1e-4


def test_zones_are_matched_by_id_in_an_edge_list(run_json):
    Path("net.csv").write_text("0,1,100\n1,2,8\n0,3,100\n")
    assert run_json("concurrent", "net.csv", "trips.tntp")["value"] == pytest.approx(2)


@pytest.mark.parametrize(
    ("name", "flags", "optimum"),
    [("SiouxFalls", [], 0.52330079), ("Anaheim", ["--undirected"], 0.61896349)],
)
def test_public_files(run_json, data, name, flags, optimum):
    paths = [data / "tntp" / f"{name}_{kind}.tntp" for kind in ("net", "trips")]
    summary = run_json("concurrent", *paths, *flags)
    assert summary["value"] - 1e-8 <= optimum <= summary["bound"] + 1e-8


def test_batch_takes_trips_as_an_option_or_a_query_column(run_json):
    Path("double.tntp").write_text(TRIPS.replace("4;", "8;"))
    Path("queries.csv").write_text("trips,eps\ntrips.tntp,0.1\ndouble.tntp,0.1\n")
    for option, expected in [("--trips=trips.tntp", [2.5]), ("--queries=queries.csv", [2.5, 1.25])]:
        summary = run_json("batch", "concurrent", "net.tntp", option, "--out=results")
        values = [float(row["value"]) for row in read_rows(summary["results"])]
        assert values == pytest.approx(expected)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["net.tntp"], 2, "TRIPS"),
        (["trips.tntp", "net.tntp"], 1, "pass the _net file"),
        (["net.tntp", "net.tntp"], 1, "pass the _trips file"),
        (["net.tntp", "unknown.tntp"], 1, "unknown.tntp: the graph has no node '9'"),
        (["net.tntp", "empty.tntp"], 1, "empty.tntp: no demand"),
        (["net.tntp", "trips.tntp", "--eps=0"], 1, "eps"),
        (["net.tntp", "trips.tntp", "--out=trips.tntp"], 1, "would overwrite"),
    ],
)
def test_bad_input(run_cli, arguments, status, message):
    Path("unknown.tntp").write_text("<NUMBER OF ZONES> 9\nOrigin 1\n9 : 4;")
    Path("empty.tntp").write_text("<NUMBER OF ZONES> 3\nOrigin 1\n2 : 0;")
    actual_status, _, error = run_cli("concurrent", *arguments)
    assert actual_status == status and message in error
