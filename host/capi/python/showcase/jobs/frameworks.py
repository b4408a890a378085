"""Libraries that read the allocator's figures, or run into its limit on purpose."""

import logging
import tempfile
from collections.abc import Iterator
from typing import Any

import torch

from jobs import GIB, GPU, MIB, be_deterministic, block, descend, digest, limit_to, network


def figures() -> Iterator[dict[str, Any]]:
    """Sizes that PyTorch's own allocator splits off exactly, since it otherwise counts the remainder too."""
    free_before, _ = torch.cuda.mem_get_info()
    kept = [block(size) for size in (1, 1000, 64 * MIB, GIB)]
    del kept[-1]
    seen = {"allocated": torch.cuda.memory_allocated(), "peak": torch.cuda.max_memory_allocated()}
    seen["peak held is plausible"] = GIB < torch.cuda.max_memory_reserved() < min(1.1 * GIB, free_before)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    limit_to(2 * GIB)
    yield seen | {
        "held": torch.cuda.memory_reserved(),
        "peak after a reset": torch.cuda.max_memory_allocated(),
        "keys": len(torch.cuda.memory_stats()),
        "summary": next(line for line in torch.cuda.memory_summary().splitlines() if "Allocated memory" in line),
        "fraction": round(torch.cuda.get_per_process_memory_fraction(), 6),
    }


def small_llama() -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    be_deterministic()
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=1000, eos_token_id=None, **sizes))


def from_pretrained() -> Iterator[dict[str, Any]]:
    from transformers import AutoModelForCausalLM

    with tempfile.TemporaryDirectory() as folder:
        small_llama().save_pretrained(folder)
        model = AutoModelForCausalLM.from_pretrained(folder, device_map="auto")
    tokens = model.generate(torch.arange(8, device=GPU)[None], max_new_tokens=8, do_sample=False)
    yield {"device": str(model.device), "tokens": tokens[0, 8:].tolist()}


def accelerate() -> Iterator[dict[str, Any]]:
    from accelerate.utils import find_executable_batch_size

    limit_to(GIB)
    refusals = []
    torch._C._cuda_attach_out_of_memory_observer(lambda *figures: refusals.append(figures[1]))
    batch = find_executable_batch_size(lambda batch: len(block(batch * 100 * MIB)) // (100 * MIB), 64)()
    yield {"batch": batch, "observed": len(refusals), "counted": torch.cuda.memory_stats()["num_ooms"]}


def lightning() -> Iterator[dict[str, Any]]:
    import pytorch_lightning as pl
    from pytorch_lightning.tuner import Tuner

    class Hungry(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.layer, self.batch_size = torch.nn.Linear(4, 1), 1

        def train_dataloader(self) -> Any:
            return torch.utils.data.DataLoader(torch.ones(4096, 4), batch_size=self.batch_size)

        def training_step(self, batch: torch.Tensor) -> torch.Tensor:
            block(len(batch) * 40 * MIB)
            return self.layer(batch).sum()

        def configure_optimizers(self) -> Any:
            return torch.optim.SGD(self.parameters(), lr=0.1)

    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    limit_to(GIB)
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
        trainer = pl.Trainer(accelerator=GPU, devices=1, default_root_dir=folder, max_steps=2, **quiet)
        batch = Tuner(trainer).scale_batch_size(Hungry())
    yield {"batch": batch, "figures": len(trainer.accelerator.get_device_stats(0))}


def cudnn_benchmark() -> Iterator[dict[str, Any]]:
    """The search for an algorithm asks how much memory it may try, and some would want more than the limit."""
    torch.manual_seed(0)
    limit_to(GIB)
    layer, images = torch.nn.Conv2d(64, 64, 7, padding=3).to(GPU), torch.randn(32, 64, 112, 112, device=GPU)

    def gradient(*, searching: bool) -> torch.Tensor:
        with torch.backends.cudnn.flags(enabled=True, benchmark=searching, allow_tf32=False):
            # A shape that has been seen is not searched for again.
            batch = images if searching else images[:16]
            return torch.autograd.grad(layer(batch)[:16].square().mean(), layer.weight)[0]

    found, plain = gradient(searching=True), gradient(searching=False)
    yield {"is right": bool((found - plain).norm() < 1e-3 * plain.norm())}


def profiler() -> Iterator[dict[str, Any]]:
    be_deterministic()
    model, inputs = network(), torch.randn(64, 1024, device=GPU)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    descend(optimizer, model(inputs).sum())
    with torch.profiler.profile(profile_memory=True) as profile:
        outputs = model(inputs)
    usage = {row.key: row.self_device_memory_usage for row in profile.key_averages()}
    yield {"addmm": usage["aten::addmm"], "gelu": usage["aten::gelu"], "outputs": digest(outputs)}
