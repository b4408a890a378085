"""DistributedDataParallel over NCCL, with one rank."""

import tempfile
from collections.abc import Iterator

import torch
from torch import distributed, nn

from jobs import GPU, be_deterministic, descend, network

STEPS = 10
WIDTH = 1024


def train() -> Iterator[list[float]]:
    be_deterministic()
    with tempfile.TemporaryDirectory() as folder:
        distributed.init_process_group("nccl", init_method=f"file://{folder}/store", rank=0, world_size=1)
        # Small buckets, so that several are reduced while the backward pass is still running.
        model = nn.parallel.DistributedDataParallel(network(WIDTH), bucket_cap_mb=4)
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
        inputs, targets = torch.randn(2, 256, WIDTH, device=GPU)
        losses = torch.stack([descend(optimizer, nn.functional.mse_loss(model(inputs), targets)) for _ in range(STEPS)])

        # With one rank, reducing in place moves nothing. This makes NCCL copy between two of our blocks.
        gathered = torch.zeros_like(losses)
        distributed.all_gather_into_tensor(gathered, losses, async_op=True).wait()
        result = gathered.tolist()
        distributed.destroy_process_group()
    yield result
