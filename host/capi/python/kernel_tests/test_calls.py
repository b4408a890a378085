"""Launches that are right, on each framework's arrays."""

import concurrent.futures
import multiprocessing
import struct
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy
import pytest
import torch

import tidegate
from kernel_support import on_host

Make = Callable[..., Any]
LINE = numpy.dtype([("slope", "f4"), ("offset", "i4")])


def test_a_kernel_writes_the_array_that_it_is_given(kernels: Any, array: Make) -> None:
    x, y = array(numpy.arange(100_000), "float32"), array(numpy.ones(100_000), "float32")
    kernels.saxpy[400, 256](2, x, y)
    assert (on_host(y) == 2 * numpy.arange(100_000) + 1).all()
    assert (on_host(x) == numpy.arange(100_000)).all()


def test_a_part_of_an_array_is_written_and_the_rest_left(kernels: Any, array: Make) -> None:
    both = array([1, 2, 3, 10, 20, 30, 40], "float32")
    kernels.saxpy[1, 32](y=both[3:6], a=2.0, x=both[:3])
    assert on_host(both).tolist() == [1, 2, 3, 12, 24, 36, 40]


def test_empty_arrays_and_grids_do_nothing(kernels: Any, array: Make) -> None:
    none, y = array([], "float32"), array([1], "float32")
    kernels.saxpy[1, 32](2.0, none, none)
    kernels.saxpy[0, 32](2.0, array([1], "float32"), y)
    assert on_host(y).tolist() == [1]


def test_each_kind_of_value_arrives_with_its_bits(kernels: Any, array: Make) -> None:
    out = array([0] * 7, "int64")
    kernels.values[1, 1](-128, 2**64 - 2, 1.5, numpy.float64(0.1), True, (1, 2, 3), struct.pack("fi", 0, -9), out)
    assert on_host(out).tolist() == [-128, -2, 0x3E00, struct.unpack("q", struct.pack("d", 0.1))[0], 1, 3, -9]


def test_structs_are_bytes_or_numpys_records(kernels: Any, array: Make) -> None:
    lines = numpy.array([(2.0, 1), (0.5, -3)], LINE)
    for given, out in [(array(lines.view("uint8")), array([0, 0], "float32")), (lines, numpy.zeros(2, "float32"))]:
        kernels.on_lines[1, 2](4.0, given, out)
        assert on_host(out).tolist() == [9, -1]


def test_vectors_are_arrays_of_their_numbers_and_flags_may_be_bools(kernels: Any, array: Make) -> None:
    sums, count = array([0, 0], "float32"), array(0, "int32")
    kernels.sum_fours[1, 2](array([[1, 2, 3, 4], [5, 6, 7, 8]], "float32"), sums)
    kernels.count_flags[2, 2](array([True, False, True]), count)
    assert (on_host(sums).tolist(), int(count)) == ([10, 26], 2)


def test_the_arrays_pick_a_generic_kernels_instance_or_its_name_does(kernels: Any, array: Make) -> None:
    floats, integers = array([1.5], "float32"), array([3], "int64")
    outs = array([0], "float32"), array([0], "int64")
    kernels.add[1, 1](floats, floats, outs[0])
    kernels.add_i64_2[1, 1](integers, integers, outs[1])
    assert [on_host(out).item() for out in outs] == [3.0, 9]
    with pytest.raises(TypeError, match=r"several instances of `add`.*add_i64_1, add_i64_2"):
        kernels.add[1, 1](integers, integers, outs[1])


def test_bfloat16_is_known_in_numpy_too(kernels: Any) -> None:
    x, out = numpy.array([1.5], ml_dtypes.bfloat16), numpy.zeros(1, ml_dtypes.bfloat16)
    kernels.add[1, 1](x, x, out)
    assert out.item() == 3


def test_a_launch_has_three_dimensions(kernels: Any, array: Make) -> None:
    out = array(numpy.zeros((3, 2, 4, 2)), "uint32")
    kernels.shape[(4, 2, 3), [8, 5]](out)
    assert on_host(out).reshape(3, 8, 2).tolist() == [[[z, 40]] * 8 for z in range(3)]


def test_a_barrier_across_the_grid_needs_a_cooperative_launch(kernels: Any, device: str) -> None:
    kernel = kernels.pass_around.with_options(cooperative=True)
    blocks = kernel.max_resident_blocks(1, device=0 if device == "cuda" else None)
    numbers = torch.zeros(blocks, dtype=torch.int32, device=device)
    kernel[blocks, 1](numbers)
    assert numbers.tolist() == [*range(1, blocks), 0]
    with pytest.raises(ValueError, match="can be resident at once"):
        kernel[blocks + 1, 1](numbers)
    with pytest.raises((ValueError, tidegate.KernelError), match="cooperative"):
        kernels.pass_around[blocks, 1](numbers)


@pytest.mark.parametrize("name", ["tensor_cores", "large_tiles"])
def test_tensor_maps_take_strided_matrices(kernels: Any, device: str, name: str) -> None:
    a, b = (torch.randn(rows, 256, device=device).bfloat16()[:, 64:192] for rows in (128, 256))
    wide = torch.zeros(128, 320, dtype=torch.bfloat16, device=device)
    if name == "tensor_cores":
        kernels.tensor_cores[(4, 2), 256, 25 << 10](a, b, wide[:, 32:288])
    else:
        kernels.large_tiles.with_options(box_rows={"a": 128, "b": 256})[1, 384, 81 << 10](a, b, wide[:, 32:288])
    expected = torch.nn.functional.pad(a.float() @ b.float().T, (32, 32))
    torch.testing.assert_close(wide.float(), expected, rtol=0.01, atol=0.05)


def test_threads_launch_side_by_side_into_one_array(kernels: Any, array: Make) -> None:
    x, y = array(numpy.ones(500), "float32"), array(numpy.zeros((8, 500)), "float32")
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda row: [kernels.saxpy[2, 256](row, x, y[row]) for _ in range(10)], range(8)))
    assert on_host(y).tolist() == [[10 * row] * 500 for row in range(8)]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_has_the_simulated_device(kernels: Any) -> None:
    def answer() -> None:
        out = numpy.zeros(1, "uint32")
        kernels.answer[1, 1](out)
        assert out[0] == 42

    answer()
    child = multiprocessing.get_context("fork").Process(target=answer)
    child.start()
    child.join(60)
    assert child.exitcode == 0
