"""Kernels and operations as PyTorch's operators, which `torch.compile` traces."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tidegate import _native, ops

_defined: dict[str, "Operator"] = {}


class Operator:
    """Called as its kernel is. `op` is the operator itself, whose first arguments are the launch's shape."""

    def __init__(self, name: str, kernel: _native.Kernel) -> None:
        schema = kernel._schema()

        def launch(grid: list[int], block: list[int], shared_memory: int, *arguments: Any) -> None:
            kernel[grid, block, shared_memory](*arguments)

        # A Rust name may be one that a schema, or the code that Inductor writes, cannot have.
        parameters = [
            f"{kind}{f'(a{position}!)' if is_written else ''} argument_{position}"
            for position, (_, kind, is_written) in enumerate(schema)
        ]
        written = [f"argument_{position}" for position, (*_, is_written) in enumerate(schema) if is_written]
        declared = f"({', '.join(['SymInt[] grid', 'SymInt[] block', 'SymInt shared_memory', *parameters])}) -> ()"
        torch.library.custom_op(f"tidegate::{name}", launch, mutates_args=written, schema=declared)
        self.op = getattr(torch.ops.tidegate, name).default
        self._name = kernel.name
        self._parameters = tuple((name, kind) for name, kind, _ in schema)

    def __getitem__(self, shape: tuple[Any, ...]) -> Callable[..., None]:
        return functools.partial(self._launch, *shape, *[0][: 3 - len(shape)])

    def _launch(self, grid: Any, block: Any, shared_memory: int, /, *given: Any, **named: Any) -> None:
        names = [name for name, _ in self._parameters]
        if len(given) > len(names) or sorted(named) != sorted(names[len(given) :]):
            raise TypeError(f"`{self._name}` takes {', '.join(names)}")
        arguments = [*given, *(named[name] for name in names[len(given) :])]
        # The operator would hide these from the kernel's own check.
        for name, argument in zip(names, arguments, strict=True):
            if isinstance(argument, torch.Tensor) and argument.requires_grad and torch.is_grad_enabled():
                raise ValueError(f"`{name}` of `{self._name}` needs a gradient, which this call would lose")
        lists = [kind.endswith("[]") for _, kind in self._parameters]
        arguments = [
            list(argument) if is_list else argument for argument, is_list in zip(arguments, lists, strict=True)
        ]
        self.op(_extents(grid), _extents(block), shared_memory, *arguments)


def operator(kernel: _native.Kernel) -> Operator:
    """The kernel as a PyTorch operator, so that `torch.compile` traces a launch with no break. Make it outside that."""
    digest = hashlib.sha256(kernel._identity().encode()).hexdigest()[:12]
    name = f"{kernel.name if kernel.name.isascii() else 'kernel'}_{digest}"
    if name not in _defined:
        _defined[name] = Operator(name, kernel)
    return _defined[name]


def _extents(extents: Any) -> list[Any]:
    return list(extents) if isinstance(extents, tuple | list) else [extents]


def _operate(name: str, inputs: list[Any], outputs: list[Any], given: list[bool], options: list[Any]) -> None:
    """A list in a schema cannot leave out an output or an option, so `given` says which there are."""
    rest = iter([*outputs, *options])
    outputs_and_options = [next(rest) if is_given else None for is_given in given]
    count = len(given) - ops._MOST_OPTIONS
    ops._operate_now(name, inputs, outputs_and_options[:count], outputs_and_options[count:])


torch.library.custom_op(
    "tidegate::operate",
    _operate,
    mutates_args=["outputs"],
    schema="(str name, Tensor?[] inputs, Tensor(a!)[] outputs, bool[] given, Scalar[] options) -> ()",
)


def operate(name: str, inputs: Sequence[Any], outputs: Sequence[Any], options: Sequence[Any]) -> None:
    if torch.is_grad_enabled() and any(it is not None and it.requires_grad for it in [*inputs, *outputs]):
        raise ValueError(f"an argument of `{name}` needs a gradient, which this call would lose")
    options = [*options, *[None] * (ops._MOST_OPTIONS - len(options))]
    given = [it is not None for it in [*outputs, *options]]
    present = [[it for it in part if it is not None] for part in (outputs, options)]
    torch.ops.tidegate.operate(name, list(inputs), present[0], given, present[1])
