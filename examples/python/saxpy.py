"""Calls a Rust kernel on NumPy arrays, which needs no GPU, and then on a GPU if PyTorch has one."""

import importlib.util
from pathlib import Path

import numpy

import tidegate

kernels = tidegate.load(Path(__file__).with_name("kernels"))

x, y = numpy.arange(1000, dtype=numpy.float32), numpy.ones(1000, dtype=numpy.float32)
kernels.saxpy[4, 256](2.0, x, y)
assert (y == 2 * x + 1).all()
print("on the simulated device:", y[:4])

if importlib.util.find_spec("torch"):
    import torch

    if torch.cuda.is_available():
        on_gpu = torch.ones(1000, device="cuda")
        kernels.saxpy[4, 256](2.0, torch.from_numpy(x).cuda(), on_gpu)
        assert (on_gpu.cpu().numpy() == y).all()
        print("on the GPU:", on_gpu[:4])
