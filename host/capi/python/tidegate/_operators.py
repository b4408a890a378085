"""Kernels and operations as PyTorch's operators, which `torch.compile` traces."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tidegate import _native, ops

_library = torch.library.Library("tidegate", "FRAGMENT")
_defined: dict[str, "Operator"] = {}


def _define(name: str, schema: str, call: Callable[..., None]) -> Any:
    """One that only writes some of its arguments. `custom_op` would do, but costs each call several launches' time."""
    _library.define(name + schema, tags=[torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides])
    _library.impl(name, call, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tidegate::{name}", lambda *arguments: None, lib=_library)
    return getattr(torch.ops.tidegate, name).default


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
        declared = f"({', '.join(['SymInt[] grid', 'SymInt[] block', 'SymInt shared_memory', *parameters])}) -> ()"
        self.op = _define(name, declared, launch)
        self._name = kernel.name
        self._names = [name for name, *_ in schema]
        self._tensors = [position for position, (_, kind, _) in enumerate(schema) if kind == "Tensor"]
        self._lists = [position for position, (_, kind, _) in enumerate(schema) if kind.endswith("[]")]

    def __getitem__(self, shape: tuple[Any, ...]) -> Callable[..., None]:
        grid, block, shared_memory = shape if len(shape) == 3 else (*shape, 0)
        return functools.partial(self._launch, _extents(grid), _extents(block), shared_memory)

    def _launch(self, grid: Any, block: Any, shared_memory: int, /, *given: Any, **named: Any) -> None:
        arguments = [*given, *[named[name] for name in self._names[len(given) :] if name in named]]
        if not len(arguments) == len(given) + len(named) == len(self._names):
            raise TypeError(f"`{self._name}` takes {', '.join(self._names)}")
        # While it is traced, the kernel's own check does not run.
        for position in self._tensors if torch.is_grad_enabled() else []:
            if getattr(arguments[position], "requires_grad", False):
                name = self._names[position]
                raise ValueError(f"`{name}` of `{self._name}` needs a gradient, which this call would lose")
        for position in self._lists:
            arguments[position] = list(arguments[position])
        self.op(grid, block, shared_memory, *arguments)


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


_define("operate", "(str name, Tensor?[] inputs, Tensor(a!)[] outputs, bool[] given, Scalar[] options) -> ()", _operate)


def operate(name: str, inputs: Sequence[Any], outputs: Sequence[Any], options: Sequence[Any]) -> None:
    if torch.is_grad_enabled() and any(it is not None and it.requires_grad for it in [*inputs, *outputs]):
        raise ValueError(f"an argument of `{name}` needs a gradient, which this call would lose")
    options = [*options, *[None] * (ops._MOST_OPTIONS - len(options))]
    given = [it is not None for it in [*outputs, *options]]
    present = [[it for it in part if it is not None] for part in (outputs, options)]
    torch.ops.tidegate.operate(name, list(inputs), present[0], given, present[1])
