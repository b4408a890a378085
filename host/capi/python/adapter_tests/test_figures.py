"""Statistics, limits and running out of memory."""

import ctypes
import os
import random
from typing import Any

import pytest

import tidegate
from support import CARD, GIB, MIB, block, cuda, limit, on_both, probe, since, torch
from test_sharing import soon


@pytest.mark.without_tidegate
def test_the_figures_of_a_random_program_are_those_of_pytorchs_own_allocator() -> None:
    def program() -> list[dict[str, int]]:
        chance, live, figures = random.Random(1), [], []
        for step in range(6000):
            if live and chance.random() < 0.45:
                live.pop(chance.randrange(len(live)))
            else:
                live.append(block(int(2 ** chance.uniform(0, 25))))
            if step % 1700 == 0:
                torch.cuda.reset_peak_memory_stats()
            if step % 2300 == 0:
                torch.cuda.reset_accumulated_memory_stats()
            if step % 100 == 0:
                # For a large block, PyTorch's own also counts what was not worth splitting off.
                same = ("allocation.", "active.", "requested_bytes.", "allocated_bytes.small", "active_bytes.small")
                stats = torch.cuda.memory_stats()
                figures.append({"keys": len(stats), **{key: stats[key] for key in stats if key.startswith(same)}})
        return figures

    ours, theirs = on_both(program)
    assert ours == theirs
    assert ours[-1]["requested_bytes.all.current"] > GIB // 2


def test_what_is_reserved_is_what_the_driver_has_given() -> None:
    small, large = block(1), block(3 * GIB + 1)
    assert torch.cuda.memory_allocated() == torch.accelerator.memory_allocated() == 3 * GIB + 1024
    assert small.data_ptr() % 512 == large.data_ptr() % 512 == 0
    assert torch.cuda.memory_reserved() == cuda.stand_in_used(0) == 3 * GIB + 4 * MIB
    assert "3076 MiB" in torch.cuda.memory_summary()
    assert (tidegate.stats().live_bytes, tidegate.stats().held_bytes) == (3 * GIB + 2, 3 * GIB + 4 * MIB)

    del large
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == cuda.stand_in_used(0) == 2 * MIB
    assert torch.cuda.max_memory_reserved() == 3 * GIB + 4 * MIB
    tidegate.reset_peaks()
    assert (torch.cuda.max_memory_reserved(), tidegate.stats().peak_live_bytes) == (2 * MIB, 1)
    assert torch.cuda.memory_reserved(1) == 0
    with pytest.raises(RuntimeError, match="Invalid device"):
        torch.cuda.memory_stats(2)


def test_running_out_of_memory_is_pytorchs_error_and_is_observed() -> None:
    assert torch.cuda.get_per_process_memory_fraction() == 1
    limit(GIB)
    assert torch.cuda.get_per_process_memory_fraction() == GIB / CARD
    observed: list[Any] = []
    torch._C._cuda_attach_out_of_memory_observer(lambda *figures: observed.append((*figures, block(1).numel())))
    kept = block(512 * MIB)
    with pytest.raises(torch.OutOfMemoryError, match=r"^CUDA out of memory\..*asked for 768.0 MiB.*limit 1.0 GiB"):
        block(768 * MIB)
    assert observed == [(0, 768 * MIB, GIB, CARD - 512 * MIB, 1)]
    assert torch.cuda.memory_stats()["num_ooms"] == 1
    with pytest.raises(torch.OutOfMemoryError):
        block(2**63 - 1)
    del kept
    assert block(GIB).numel() == GIB


@since("2.12", "throw_on_cudamalloc_oom")
@pytest.mark.without_tidegate
@pytest.mark.parametrize("rejects", [True, False])
def test_a_request_over_the_budget_is_rejected_if_the_settings_ask_for_that(rejects: bool) -> None:
    def program() -> list[object]:
        os.environ["PYTORCH_ALLOC_CONF"] = f"throw_on_cudamalloc_oom:{rejects}"
        _kept, rejection, observed = block(GIB), (ctypes.c_size_t * 4)(), []
        probe().probe_observe_rejections(rejection)
        torch._C._cuda_attach_out_of_memory_observer(lambda *figures: observed.append(figures[1]))
        # PyTorch's own takes from the stand-in whatever it asks for, unless it has a limit.
        limit(CARD if rejects else CARD - GIB)
        with pytest.raises(torch.OutOfMemoryError, match=r"^CUDA out of memory\."):
            block(CARD)
        # PyTorch's own tells of a rejection on another thread.
        soon(lambda: rejection[-1] or not rejects)
        stats = torch.cuda.memory_stats()
        return [list(rejection), observed, stats["num_oom_rejections"], stats["num_ooms"]]

    ours, theirs = on_both(program)
    assert ours == theirs == ([[0, CARD, GIB, CARD], [], 1, 0] if rejects else [[0] * 4, [CARD], 0, 1])


@since("2.12", "throw_on_cudamalloc_oom")
def test_a_request_is_not_rejected_while_the_cache_can_make_room_for_it() -> None:
    torch._C._accelerator_setAllocatorSettings("throw_on_cudamalloc_oom:True")
    limit(GIB)
    block(600 * MIB)
    kept = block(900 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        block(kept.nbytes)
    assert torch.cuda.memory_stats()["num_oom_rejections"] == 1


def test_the_profiler_sees_each_block() -> None:
    block(1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        kept = block(3 * MIB)
    assert [event.device_memory_usage for event in profile.events() if event.name == "aten::empty"] == [kept.nbytes]


def test_a_raw_block_is_counted_and_is_freed_only_once() -> None:
    address = torch.cuda.caching_allocator_alloc(1000, stream=torch.cuda.Stream())
    assert torch.cuda.memory_allocated() == 1024
    torch.cuda.caching_allocator_delete(address)
    assert (torch.cuda.memory_allocated(), block(0).data_ptr()) == (0, 0)
    with pytest.raises(RuntimeError, match="freed already"):
        torch.cuda.caching_allocator_delete(address)


def test_a_tensor_is_unknown_to_the_c_interface_and_its_blocks_to_pytorch() -> None:
    library, ok, unknown_pointer = ctypes.CDLL(os.environ["TIDEGATE_LIBRARY"]), 0, 3
    tensor, theirs, size = block(4096), ctypes.c_void_p(), ctypes.c_size_t(4096)
    assert library.tidegate_alloc_checked(ctypes.byref(theirs), size, 0, None) == ok

    start = ctypes.c_void_p(tensor.data_ptr())
    assert library.tidegate_record_stream_checked(start, None) == unknown_pointer
    for length in (0, 1, 4096):
        assert library.tidegate_free_checked(start, ctypes.c_size_t(length)) == unknown_pointer
    with pytest.raises(RuntimeError, match="not the start of a live block"):
        torch.cuda.caching_allocator_delete(theirs.value)

    assert [segment["allocated_size"] for segment in torch.cuda.memory_snapshot()] == [4096]
    assert library.tidegate_free_checked(theirs, size) == ok
    del tensor
    assert torch.cuda.memory_allocated() == 0
