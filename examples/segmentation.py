"""Segment a batch of noisy images by graph cuts, and learn the strength of the smoothing.

Give a file name to save the plot, which needs Matplotlib.
"""

import sys

import torch

import torchflow

SIDE = 48
y, x = torch.meshgrid(*[torch.linspace(-1, 1, SIDE)] * 2, indexing="ij")
lobes = torch.tensor([3, 4, 5, 6])[:, None, None]
truth = torch.hypot(x, y) < 0.58 + 0.18 * torch.sin(lobes * torch.atan2(y, x))
images = truth + 0.5 * torch.randn(truth.shape, generator=torch.Generator().manual_seed(0))

g = torchflow.Graph.from_grid(truth.shape, batch_axis=0)
evidence = images.flatten() - 0.5  # the cost of calling a pixel background; it may be negative
labels = truth.flatten()
boundary_length = (labels[g.edges[0]] != labels[g.edges[1]]).sum()

# The loss is the energy of the true labels above the minimum energy.
smoothing = torch.tensor(0.0, requires_grad=True)
optimizer = torch.optim.SGD([smoothing], lr=0.8)
for step in range(5):
    cut = torchflow.solve_graph_cut(g, evidence, 0, weight=smoothing)
    accuracy = (cut.source_side == labels).float().mean()
    print(f"step {step}: smoothing {smoothing.item():.2f}, {accuracy:.1%} of the pixels correct")
    loss = (evidence[~labels].sum() + smoothing * boundary_length - cut.value.sum()) / g.num_nodes
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

if sys.argv[1:]:
    from matplotlib.figure import Figure

    figure = Figure((8, 2.05), layout="constrained")
    panels = zip(figure.subplots(1, len(images)), images, g.to_grid(cut.source_side), strict=True)
    for axes, image, side in panels:
        axes.imshow(image, "gray")
        axes.contour(side, [0.5], colors="orangered", linewidths=1.5)
        axes.set(xticks=[], yticks=[])
    figure.savefig(sys.argv[1], dpi=90)
