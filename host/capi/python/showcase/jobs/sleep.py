"""Models that take turns in the memory of one."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

import tidegate
from jobs import GPU, MIB, descend, digest, limit_to, network

WIDTH = 8192
# A model's weights take 1 GiB.
LIMIT = 1536 * MIB


class Served:
    """A model, and its forward pass as a graph. That draws random numbers and multiplies, so that it needs what PyTorch
    shares between graphs: the generator's state, and a workspace for cuBLAS."""

    def __init__(self, name: str) -> None:
        self.name, self.graph = name, torch.cuda.CUDAGraph()
        with tidegate.group(name), torch.no_grad():
            self.model = torch.nn.Sequential(network(WIDTH), torch.nn.Dropout(0.1))
            self.inputs = torch.randn(64, WIDTH, device=GPU)
            self.model(self.inputs)
            with torch.cuda.graph(self.graph):
                self.outputs = self.model(self.inputs)

    def answers(self) -> tuple[str, str]:
        """From the graph, and without it."""
        torch.manual_seed(1)
        self.graph.replay()
        with torch.no_grad():
            return digest(self.outputs), digest(self.model(self.inputs))


def seconds(call: Callable[..., None], *arguments: Any) -> float:
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def in_turn() -> Iterator[dict[str, Any]]:
    limit_to(LIMIT)
    models, expected, first_sleeps = [], [], []
    for name in ("chat", "code"):
        models.append(Served(name))
        expected.append(models[-1].answers())
        first_sleeps.append(seconds(tidegate.sleep, name))
    asleep = tidegate.stats()

    answers, wakes, sleeps = [], [], []
    for model in models * 3:
        wakes.append(seconds(tidegate.wake, model.name))
        answers.append(model.answers())
        sleeps.append(seconds(tidegate.sleep, model.name))

    tidegate.wake("chat")
    try:
        tidegate.wake("code")
        is_refused = False
    except torch.OutOfMemoryError:
        is_refused = True
    tidegate.sleep("chat", discard=True)
    tidegate.wake("code")
    is_whole = models[1].answers() == expected[1]
    tidegate.sleep("code")
    tidegate.wake("chat")
    are_zeros = not any(bool(parameter.any()) for parameter in models[0].model.parameters())
    tidegate.sleep("chat", discard=True)

    claims = {
        "the two models differ": expected[0] != expected[1],
        "both sleep in no device memory": asleep.sleeping_bytes > LIMIT and asleep.held_bytes < 128 * MIB,
        "each answers as before": answers == expected * 3,
        "a wake that does not fit raises, and leaves its model whole": is_refused and is_whole,
        "what was discarded wakes as zeros": are_zeros,
        "training goes on across sleeps": training(sleeps=True) == training(sleeps=False),
    }
    yield {"claims": claims, "seconds": {"first sleep": first_sleeps[0], "sleep": min(sleeps), "wake": min(wakes)}}


def training(*, sleeps: bool) -> str:
    """The weights, the gradients and the optimizer's state are all in the group."""
    torch.manual_seed(2)
    with tidegate.group("training"):
        model, inputs = network(), torch.randn(256, 1024, device=GPU)
    optimizer, losses = torch.optim.Adam(model.parameters()), []
    for _ in range(5):
        with tidegate.group("training"):
            losses.append(descend(optimizer, model(inputs).square().mean()))
        if sleeps:
            tidegate.sleep("training")
            tidegate.wake("training")
    return digest(*losses)
