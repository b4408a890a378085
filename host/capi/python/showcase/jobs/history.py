"""A recorded training step, read by PyTorch's tools and by `tidegate replay`."""

import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from jobs import GPU, be_deterministic, descend, network


def snapshot() -> Iterator[dict[str, Any]]:
    be_deterministic()
    torch.cuda.memory._record_memory_history(stacks="python")
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    for rows in (64, 4096, 512):
        descend(optimizer, model(torch.randn(rows, 1024, device=GPU)).sum())
    recorded = torch.cuda.memory._snapshot()
    with tempfile.TemporaryDirectory() as folder:
        torch.cuda.memory._dump_snapshot(path := Path(folder, "snapshot.pickle"))
        command = [os.environ.get("TIDEGATE_BIN", "tidegate"), "replay", path, "--json"]
        report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    allocations = [event for event in recorded["device_traces"][0] if event["action"] == "alloc"]
    yield {
        "allocations": len(allocations),
        "have stacks": any(frame["name"] == "descend" for event in allocations for frame in event["frames"]),
        "viewer's page": "<script" in torch.cuda._memory_viz.trace_plot(recorded),
        "replayed": (report["allocations"], report["peak_live_bytes"], report["warnings"]),
        "peak held is recorded": report["recorded_peak_held_bytes"] == torch.cuda.max_memory_reserved(),
    }
