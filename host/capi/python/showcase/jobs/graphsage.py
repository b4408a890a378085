"""GraphSAGE on sampled subgraphs whose size varies from step to step.

Two kinds of tensor outlive the large per-edge ones that they are allocated between: the activations
kept for the backward pass, and the seed nodes' embeddings, which the job exports as it trains. In an
allocator that frees only whole segments, each can pin a segment that a later, larger tensor does not fit in.
"""

import random
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from torch_geometric.nn import GraphSAGE

from jobs import GPU, descend, limit_to

STEPS = 60
MOST_SEEDS = 8_000
NODES_PER_SEED = 25
EDGES_PER_NODE = 10
FEATURES, HIDDEN, CLASSES = 128, 256, 47


def train(limit: int | None) -> Iterator[dict[str, Any]]:
    """Trains until it has finished or has run out of memory."""
    if limit is not None:
        limit_to(limit)
    losses, error = [], None
    try:
        for loss in steps():
            losses.append(loss.item())
    except torch.OutOfMemoryError as raised:
        error = str(raised)
    yield {
        "steps": len(losses),
        "mean_loss": sum(losses) / max(len(losses), 1),
        "error": error,
        "peak_held": torch.cuda.max_memory_reserved(),
        "peak_live": torch.cuda.memory_stats()["requested_bytes.all.peak"] if limit is None else None,
    }


def steps(most_seeds: int = MOST_SEEDS) -> Iterator[torch.Tensor]:
    torch.manual_seed(0)
    sizes = random.Random(3)
    encoder = GraphSAGE(FEATURES, HIDDEN, num_layers=3).to(GPU)
    classifier = torch.nn.Linear(HIDDEN, CLASSES).to(GPU)
    optimizer = torch.optim.Adam([*encoder.parameters(), *classifier.parameters()], lr=1e-3)
    exported = []

    def loss_on_batch(seeds: int) -> torch.Tensor:
        nodes = seeds * NODES_PER_SEED
        features = torch.randn(nodes, FEATURES, device=GPU)
        edges = torch.randint(nodes, (2, nodes * EDGES_PER_NODE), device=GPU)
        embeddings = encoder(features, edges)[:seeds]
        exported.append(embeddings.detach().clone())
        return cross_entropy(classifier(embeddings), features[:seeds, :CLASSES].argmax(dim=1))

    for _ in range(STEPS):
        yield descend(optimizer, loss_on_batch(sizes.randint(MOST_SEEDS // 8, MOST_SEEDS) * most_seeds // MOST_SEEDS))
