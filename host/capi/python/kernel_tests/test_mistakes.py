"""Calls that the signature refuses, and bugs that the kernel has."""

from collections.abc import Callable
from typing import Any

import numpy
import pytest
import torch

import tidegate
from kernel_support import CRATE, line_of_panic, on_host, python

Make = Callable[..., Any]


def test_an_array_that_does_not_suit_its_parameter_is_refused_by_that_name(kernels: Any, array: Make) -> None:
    x, y = array(numpy.ones(8), "float32"), array(numpy.zeros(8), "float32")
    saxpy = kernels.saxpy[1, 8]
    with pytest.raises(TypeError, match=r"`x` of `saxpy` takes elements of float32, not .*float64"):
        saxpy(2.0, array(numpy.ones(8)), y)
    with pytest.raises(TypeError, match=r"`x` of `saxpy` takes a PyTorch tensor.*not `list`"):
        saxpy(2.0, [1.0] * 8, y)
    with pytest.raises(ValueError, match="`y` of `saxpy` must be contiguous"):
        saxpy(2.0, x, y[::2])
    with pytest.raises(ValueError, match="`x` of `saxpy` must be contiguous"):
        saxpy(2.0, x.reshape(2, 4).T, y)
    with pytest.raises(ValueError, match="`y` of `saxpy` is written, and overlaps `x`"):
        saxpy(2.0, y[:5], y[4:])
    with pytest.raises(ValueError, match=r"`fours` of `sum_fours`.*aligned to 16"):
        kernels.sum_fours[1, 1](x[1:5], y[:1])
    with pytest.raises(ValueError, match=r"`fours` of `sum_fours`.*whole number"):
        kernels.sum_fours[1, 1](x[:6], y[:1])
    with pytest.raises(ValueError, match=r"`out` of `answer`.*empty"):
        kernels.answer[1, 1](array([], "uint32"))
    with pytest.raises(TypeError, match=r"`y` of `add` takes elements of float32, not .*int64"):
        kernels.add[1, 1](x, array([1]), y)
    with pytest.raises(TypeError, match=r"`cache` of `first_page` takes tracked pages"):
        kernels.first_page[1, 1](x, y)
    assert not on_host(y).any()


def test_numpys_other_layouts_are_refused(kernels: Any) -> None:
    x, y, saxpy = numpy.ones(8, "float32"), numpy.zeros(8, "float32"), kernels.saxpy[1, 8]
    with pytest.raises(ValueError, match=r"`x` of `saxpy`.*go backwards"):
        saxpy(2.0, x[::-1], y)
    with pytest.raises(TypeError, match=r"`x` of `saxpy`.*not >f4"):
        saxpy(2.0, x.astype(">f4"), y)
    with pytest.raises(ValueError, match=r"`x` of `saxpy`.*aligned to 4"):
        saxpy(2.0, numpy.zeros(33, "uint8")[1:].view("float32"), y)
    with pytest.raises(ValueError, match="`y` of `saxpy` is written, and the array is read-only"):
        saxpy(2.0, x, numpy.frombuffer(bytes(32), "float32"))
    with pytest.raises(TypeError, match=r"`lines` of `on_lines` takes elements of `Line`"):
        kernels.on_lines[1, 1](1.0, numpy.array([(None,)], [("anything", object)]), y)


def test_tensors_that_are_not_their_memory_are_refused(kernels: Any, device: str) -> None:
    x, y = torch.ones(1, device=device), torch.zeros(1, device=device)
    for odd in [torch._neg_view(x), x.to("meta"), x.to_sparse()]:
        with pytest.raises((TypeError, ValueError), match="`x` of `saxpy`"):
            kernels.saxpy[1, 1](2.0, odd, y)


def test_a_matrix_that_tiles_cannot_use_is_refused(kernels: Any, device: str) -> None:
    a, b, c = (torch.zeros(64, 64, dtype=torch.bfloat16, device=device) for _ in range(3))
    product = kernels.tensor_cores[1, 256, 25 << 10]
    with pytest.raises(ValueError, match=r"`b` of `tensor_cores`.*dense"):
        product(a, b.T, c)
    with pytest.raises(ValueError, match=r"`c` of `tensor_cores`.*overlaps itself"):
        product(a, b, c[:1].expand(64, 64))
    with pytest.raises(ValueError, match=r"`a` of `tensor_cores`.*2 to 4 dimensions"):
        product(a[0], b, c)


@pytest.mark.parametrize(
    ("position", "value", "error"),
    [
        (0, 128, ValueError),
        (0, 1.5, TypeError),
        (1, -1, ValueError),
        (2, 1e6, ValueError),
        (3, "1", TypeError),
        (3, torch.ones(()), TypeError),
        (4, 1, TypeError),
        (5, [1, 2], ValueError),
        (6, 8, ValueError),
        (6, b"short", ValueError),
    ],
)
def test_a_value_that_does_not_fit_is_refused_by_its_name(kernels: Any, position: int, value: Any, error: Any) -> None:
    arguments = [0, 0, 0.0, 0.0, False, [0, 0, 0], bytes(8), numpy.zeros(7, "int64")]
    kernels.values[1, 1](*arguments)
    arguments[position] = value
    with pytest.raises(error, match=f"`{'abcdefg'[position]}` of `values`"):
        kernels.values[1, 1](*arguments)


def test_a_call_of_the_wrong_form_says_what_the_kernel_takes(kernels: Any) -> None:
    x, y = numpy.ones(1, "float32"), numpy.zeros(1, "float32")
    for call, error, message in [
        (lambda: kernels.saxpy(2.0, x, y), TypeError, r"saxpy\[grid, block\]"),
        (lambda: kernels.saxpy[1], TypeError, r"saxpy\[grid, block\]"),
        (lambda: kernels.saxpy[-1, 1], ValueError, "a grid is"),
        (lambda: kernels.saxpy[1, 2000](2.0, x, y), ValueError, "blocks of 1 to 1024 threads"),
        (lambda: kernels.saxpy[1, 1](2.0, x), TypeError, "`y` of `saxpy` was given no argument"),
        (lambda: kernels.saxpy[1, 1](2.0, x, y, z=1), TypeError, r"a: f32, x: &\[f32\], y: &mut \[f32\].*'z'"),
        (lambda: kernels.idle[1, 1](1), TypeError, "takes no array"),
        (lambda: kernels.sapxy, AttributeError, "no kernel called `sapxy`.*saxpy"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.gpu
def test_arrays_of_two_devices_or_frameworks_are_refused(kernels: Any) -> None:
    import cupy

    for x, place in [(torch.ones(1), "on the CPU"), (cupy.ones(1, "float32"), "CuPy's, on cuda:0")]:
        with pytest.raises(ValueError, match=f"`y` of `saxpy` is PyTorch's, on cuda:0, and `x` is {place}"):
            kernels.saxpy[1, 1](2.0, x, torch.ones(1, device="cuda"))


def test_a_gradient_is_never_lost_or_spoiled_unnoticed(kernels: Any, device: str) -> None:
    x, y = torch.ones(1, device=device, requires_grad=True), torch.ones(1, device=device)
    with pytest.raises(ValueError, match="`x` of `saxpy` needs a gradient"):
        kernels.saxpy[1, 1](2.0, x, y)
    product = x * y
    with torch.no_grad():
        kernels.saxpy[1, 1](2.0, x, y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()
    with torch.inference_mode():
        kernels.saxpy[1, 1](2.0, y, new := torch.zeros(1, device=device))
    assert new.item() == 6


def test_the_simulated_device_finds_a_race_and_then_goes_on(kernels: Any) -> None:
    numbers = numpy.arange(64, dtype="uint32")
    with pytest.raises(tidegate.KernelError, match=r"in kernel `reverse_racy`") as raised:
        kernels.reverse_racy[1, 64](numbers)
    assert raised.value.bug == "Race"
    assert raised.value.file.endswith("shared_memory.rs")
    assert numbers.tolist() == list(range(64))
    kernels.reverse[1, 64](numbers)
    assert numbers.tolist() == list(range(63, -1, -1))


def test_a_panic_gives_its_message_file_and_line(kernels: Any) -> None:
    with pytest.raises(tidegate.KernelError, match="it is not positive") as raised:
        kernels.positive[1, 2](torch.tensor([1.0, -1.0]))
    assert (raised.value.bug, raised.value.line) == ("Panic", line_of_panic())
    assert raised.value.file.endswith("python/src/lib.rs")


@pytest.mark.gpu
@pytest.mark.parametrize("then", ["torch.cuda.synchronize()", "while True: kernels.positive[1, 1](x)"])
def test_a_panic_on_a_gpu_gives_its_file_and_line_whichever_call_fails(then: str) -> None:
    launch = "x = torch.zeros(1, device='cuda'); kernels.positive[1, 1](x)"
    outcome = python("-c", f"import tidegate, torch; kernels = tidegate.load({str(CRATE)!r}); {launch}\n{then}")
    assert outcome.returncode == 1
    assert f"python/src/lib.rs:{line_of_panic()}" in outcome.stderr
    assert ("KernelError" in outcome.stderr) == ("kernels" in then)


def test_an_unsafe_kernel_must_be_vouched_for_and_is_still_watched(kernels: Any) -> None:
    words = numpy.zeros(8, "int32")
    with pytest.raises(TypeError, match="`poke` is an `unsafe fn`"):
        kernels.poke[1, 1](words, 0)
    poke = kernels.poke.with_options(unsafe=True)[1, 1]
    poke(words[:4], 3)
    with pytest.raises(tidegate.KernelError, match=r"element 4 of `to` is written(.|\n)*writes it"):
        poke(words[:4], 4)
    assert words.tolist() == [0, 0, 0, 1, 0, 0, 0, 0]


def test_a_seed_picks_the_order_and_strictness_adds_checks(kernels: Any) -> None:
    def order(seed: int) -> tuple[int, ...]:
        places = numpy.zeros(16, "int32")
        with tidegate.simulation(seed=seed):
            kernels.arrive[16, 1](numpy.zeros(1, "int32"), places)
        return tuple(places)

    assert order(3) == order(3)
    assert len({order(seed) for seed in range(10)}) > 1
    out = numpy.zeros(2, "uint32")
    with tidegate.simulation(strict=True), pytest.raises(tidegate.KernelError, match="absent lane"):
        kernels.from_absent_lane[1, 2](out)
    kernels.from_absent_lane[1, 2](out)
