"""PyTorch's settings for its allocator are honoured, or else named."""

import os
from pathlib import Path

import pytest

import tidegate
from support import (
    GIB,
    MIB,
    block,
    cuda,
    filled,
    limit,
    on_both,
    python,
    queue_job,
    since,
    torch,
    values,
)

pytestmark = pytest.mark.without_tidegate

configure = torch._C._accelerator_setAllocatorSettings


def run(program: str, **environment: str) -> tuple[str, str]:
    outcome = python("-m", "tidegate", "-c", f"import torch; {program}", **environment)
    return outcome.stdout.strip(), outcome.stderr


def test_with_caching_off_a_block_is_in_no_statistic_and_its_free_waits_for_the_device() -> None:
    def program() -> list[object]:
        cached = filled(MIB, 1)
        torch.cuda.caching_allocator_enable(False)
        first, second, job = filled(3 * MIB, 2), block(3 * MIB), queue_job(torch.cuda.Stream())
        seen = [torch.cuda.memory_allocated(), values(cached), values(first), cuda.stand_in_is_finished(job)]
        del cached, first
        seen += [torch.cuda.memory_allocated(), cuda.stand_in_is_finished(job)]
        torch.cuda.caching_allocator_enable(True)
        del second
        kept = block(MIB)
        return [*seen, torch.cuda.memory_allocated() == kept.nbytes]

    ours, theirs = on_both(program)
    assert ours == theirs == [MIB, [1], [2], False, 0, True, True]


@pytest.mark.parametrize("compiler", ["c++", "no-such-compiler"])
def test_the_variable_that_turns_caching_off_holds(compiler: str, tmp_path: Path) -> None:
    program = "import tidegate; x = torch.empty(9, device='cuda'); print(tidegate.stats().held_bytes)"
    cache = {} if compiler == "c++" else {"XDG_CACHE_HOME": str(tmp_path)}
    printed, errors = run(program, PYTORCH_NO_CUDA_MEMORY_CACHING="1", CXX=compiler, **cache)
    assert printed == "0", errors


def test_a_memory_fraction_holds() -> None:
    program = "print(torch.cuda.get_per_process_memory_fraction(1))"
    assert run(program, PYTORCH_CUDA_ALLOC_CONF="per_process_memory_fraction:0.5") == ("0.5", "")


@pytest.mark.parametrize("variable", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_another_backend_is_refused_in_our_own_words(variable: str) -> None:
    setting = {variable: "roundup_power2_divisions:2, backend:cudaMallocAsync"}
    for arguments in (["-m", "tidegate", "-c", ""], ["-c", "import tidegate; tidegate.install()"]):
        outcome = python(*arguments, **setting)
        assert outcome.returncode != 0
        assert outcome.stderr.endswith(f"two allocators; take that setting out of {variable}\n")


def test_settings_that_ask_for_what_tidegate_does_anyway_pass_quietly() -> None:
    setting = "backend:native,expandable_segments:True,release_lock_on_cudamalloc:True,pinned_num_register_threads:2"
    program = "torch.empty(9, device='cuda'); print(torch.cuda.get_allocator_backend())"
    assert run(program, PYTORCH_ALLOC_CONF=setting) == ("tidegate", "")


def test_settings_that_can_have_no_effect_are_named() -> None:
    program = "torch._C._accelerator_setAllocatorSettings('max_split_size_mb:64'); torch.cuda.init()"
    _, errors = run(program, PYTORCH_ALLOC_CONF="large_segment_size_mb:32,expandable_segments:False")
    assert all(key in errors for key in ("max_split_size_mb", "large_segment_size_mb", "expandable_segments:False"))


@since("2.15", "settings for reserving addresses")
@pytest.mark.parametrize("setting", ["expandable_segments_reserve:0.5", "expandable_segments_reserve_by_class:[a:2G]"])
def test_settings_for_reserving_addresses_are_named(setting: str) -> None:
    _, errors = run("torch.cuda.init()", PYTORCH_ALLOC_CONF=setting)
    assert f"{setting.split(':')[0]} has no effect" in errors


def test_a_snapshot_shows_the_settings_as_on_pytorchs_own_allocator() -> None:
    def program() -> object:
        configure("expandable_segments:True,roundup_power2_divisions:2,garbage_collection_threshold:0.5")
        torch.cuda.init()
        return torch.cuda.memory._snapshot()["allocator_settings"]

    ours, theirs = on_both(program)
    assert ours == theirs


@pytest.mark.parametrize("divisions", ["4", "[1:8,8:2,>:1]"])
def test_sizes_are_rounded_as_pytorch_is_told_to(divisions: str) -> None:
    def program() -> list[int]:
        configure(f"roundup_power2_divisions:{divisions}")
        # From this, PyTorch's own cuts every block to its size.
        block(GIB)
        sizes, kept = [], []
        for size in (1, 513, 2049, 5000, 70_000, 700_000, 1_300_000, 9 * MIB + 1, 100 * MIB + 1):
            kept.append(block(size))
            sizes.append(torch.cuda.memory_allocated())
        return sizes

    ours, theirs = on_both(program)
    assert ours == theirs


def test_above_the_threshold_for_collecting_garbage_the_cache_gives_memory_back() -> None:
    tidegate.install()
    limit(GIB)
    held = []
    for setting in ("", "garbage_collection_threshold:0.5"):
        configure(setting)
        torch.cuda.empty_cache()
        for stream in (torch.cuda.Stream(), torch.cuda.Stream()):
            with torch.cuda.stream(stream):
                queue_job(stream)
                block(400 * MIB)
        held.append(torch.cuda.memory_reserved())
    assert held == [800 * MIB, 512 * MIB]


@pytest.mark.parametrize("is_on", [True, False])
def test_a_recorded_block_is_reused_within_a_capture_once_its_streams_have_joined(is_on: bool) -> None:
    def program() -> list[object]:
        configure(f"graph_capture_record_stream_reuse:{is_on}")
        source, side, graph, starts = filled(16 * MIB, 1), torch.cuda.Stream(), torch.cuda.CUDAGraph(), set()
        result, early = block(16 * MIB), []
        with torch.cuda.graph(graph):
            for _ in range(20):
                temporary = source.clone()
                starts.add(start := temporary.data_ptr())
                side.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(side):
                    result.copy_(temporary)
                temporary.record_stream(side)
                del temporary
                early.append(source.clone().data_ptr() == start)
                torch.cuda.current_stream().wait_stream(side)
        graph.replay()
        return [len(starts) <= 2, any(early), values(result)]

    ours, theirs = on_both(program)
    assert ours == theirs == [is_on, False, [1]]


def test_a_warm_step_above_the_threshold_for_collecting_garbage_does_not_wait() -> None:
    tidegate.install()
    limit(2 * GIB)
    configure("garbage_collection_threshold:0.25")
    _weights, waits = block(600 * MIB), []
    for _ in range(20):
        kept = [block(100 * MIB), block(50 * MIB)]
        for size in (200, 300):
            del kept[0]
            kept.append(block(size * MIB))
        del kept
        waits.append(cuda.stand_in_device_waits())
    assert waits[10] == waits[-1]


@pytest.mark.parametrize(
    ("name", "value", "allocated", "fraction"),
    [
        ("PYTORCH_NO_CUDA_MEMORY_CACHING", "1", 0, 1.0),
        ("PYTORCH_CUDA_ALLOC_CONF", "per_process_memory_fraction:0.5", 9 * MIB + 512, 0.5),
        ("PYTORCH_ALLOC_CONF", "backend:native,roundup_power2_divisions:2", 12 * MIB, 1.0),
    ],
)
def test_a_variable_that_is_set_after_the_import_and_before_cuda_starts_holds(
    name: str, value: str, allocated: int, fraction: float
) -> None:
    def program() -> tuple[int, float]:
        os.environ[name] = value
        _kept = block(9 * MIB + 4)
        return torch.cuda.memory_allocated(), torch.cuda.get_per_process_memory_fraction()

    assert on_both(program) == [(allocated, fraction)] * 2


def test_the_program_can_lift_the_environments_fraction_before_its_first_tensor() -> None:
    program = "torch.cuda.set_per_process_memory_fraction(1.0); print(torch.cuda.get_per_process_memory_fraction())"
    assert run(program, PYTORCH_ALLOC_CONF="per_process_memory_fraction:0.5") == ("1.0", "")


@pytest.mark.parametrize(("most", "fraction"), [(6 * GIB, 0.25), (GIB, 0.125)])
def test_the_tighter_of_a_limit_and_the_environments_fraction_holds(most: int, fraction: float) -> None:
    os.environ["PYTORCH_ALLOC_CONF"] = "per_process_memory_fraction:0.25"
    tidegate.install(limit=most)
    assert torch.cuda.get_per_process_memory_fraction() == fraction


def test_the_program_can_name_the_native_backend() -> None:
    tidegate.install()
    configure("backend:native,roundup_power2_divisions:2")
    _kept = block(9 * MIB)
    assert (torch.cuda.get_allocator_backend(), torch.cuda.memory_allocated()) == ("tidegate", 12 * MIB)
