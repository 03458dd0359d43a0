import pytest

from torchflow import InputError, read

COUNTS = {  # nodes, non-loop edges, and components where they are known
    "walshaw/add20.graph": (2395, 7462, 1),
    "walshaw/data.graph": (2851, 15093, 1),
    "walshaw/3elt.graph": (4720, 13722, 1),
    "walshaw/uk.graph": (4824, 6837, 1),
    "walshaw/bcsstk33.graph.gz": (8738, 291583, 1),
    "walshaw/crack.graph.gz": (10240, 30380, 1),
    "walshaw/wing_nodal.graph.gz": (10937, 75488, 1),
    "walshaw/4elt.graph.gz": (15606, 45878, 1),
    "walshaw/fe_sphere.graph.gz": (16386, 49152, 1),
    "walshaw/memplus.graph.gz": (17758, 54196, 1),
    "walshaw/fe_body.graph.gz": (45087, 163734, 351),
    "walshaw/t60k.graph.gz": (60005, 89440, 1),
    "walshaw/finan512.graph.gz": (74752, 261120, 1),
    "metis/copter2.graph.gz": (55476, 352238, 1),
    "metis/test.mgraph": (766, 1314, 1),
    "metis/power.graph": (4941, 6594, 1),
    "metis/PGPgiantcompo.graph.gz": (10680, 24316, 1),
    "metis/hep-th.graph": (8361, 15751, 1332),
    "metis/lesmis.graph": (77, 254, 1),
    "snap/facebook_combined.txt.gz": (4039, 88234, 1),
    "snap/email-Enron.txt.gz": (36692, 183831, 1065),
    "snap/ca-GrQc.txt.gz": (5242, 14484, 355),
    "citation/cora.cites": (2708, 5278, 78),
    "road/rome99.gr": (3353, 4831, 1),
    "road/luxembourg.osm.graph.gz": (114599, 119666, 1),
    "matrixmarket/1138_bus.mtx": (1138, 1458, 1),
    "matrixmarket/bcspwr10.mtx": (5300, 8271, 1),
    "matrixmarket/GD97_b.mtx": (47, 132, 2),
    "matrixmarket/zenios.mtx": (2873, 12159, 2650),
    "matrixmarket/west0067.mtx": (67, 287, 1),
    "matrixmarket/Ragusa16.mtx": (24, 58, 1),
    "tu/MUTAG/MUTAG_A.txt": (3371, 3721, 188),
    "gset/G1.txt.gz": (800, 19176, None),
    "gset/G11.txt": (800, 1600, None),
    "gset/G14.txt": (800, 4694, None),
    "gset/G22.txt.gz": (2000, 19990, None),
    "gset/G48.txt": (3000, 6000, None),
    "gset/G55.txt": (5000, 12498, None),
    "maxflow/ak-4102.max.gz": (16414, 24619, None),
    "maxflow/genrmf_max_flow.dat": (8, 12, None),
    "maxflow/random_max_flow7.dat.gz": (1000, 9603, None),
    "maxflow/random_max_flow5.dat": (10000, 5984, None),
    "maxflow/mesh_60x60.dmx": (3602, 10740, None),
    "tntp/SiouxFalls_net.tntp": (24, 38, None),
    "tntp/Anaheim_net.tntp": (416, 634, None),
    "circuitscape/sgNetworkVerify1/sgNetworkVerify1_graph_conductances.txt": (67, 163, 4),
    "circuitscape/sgNetworkVerify2/sgNetworkVerify2_graph_conductances.txt": (7, 7, 1),
    "circuitscape/mgNetworkVerify1/mgNetworkVerify1_graph_resistances.txt": (4, 4, 1),
    "circuitscape/mgNetworkVerify2/mgNetworkVerify2_graph_resistances.txt": (5, 5, 1),
}
ASYMMETRIC = {"road/rome99.gr", "matrixmarket/west0067.mtx", "matrixmarket/Ragusa16.mtx"}


@pytest.mark.parametrize("name", COUNTS)
def test_public_file_counts(data, device, name):
    nodes, edges, components = COUNTS[name]
    if name in ASYMMETRIC:
        with pytest.raises(InputError, match=r"line \d+: opposite arcs disagree"):
            read(data / name)
    g = read(data / name, symmetrize="max" if name in ASYMMETRIC else None, device=device)
    assert (g.num_nodes, (g.edges[0] != g.edges[1]).sum()) == (nodes, edges)
    assert components in (None, len(g.components().unique()))


def test_non_graph_files_raise(data):
    for path in [data / "matrixmarket/lp_afiro.mtx", *(data / "setcover").iterdir()]:
        with pytest.raises(InputError, match=r"line \d+: "):
            read(path)
