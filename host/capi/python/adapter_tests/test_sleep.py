"""Groups that sleep. The stand-in runs no kernels, so the library's own tests check that zeros are written."""

import ctypes
import json
import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path

import pytest

import tidegate
from support import (
    GIB,
    MIB,
    block,
    cuda,
    external_stream,
    filled,
    install_hooks,
    is_mapped,
    limit,
    made_on,
    note_free,
    queue_job,
    since,
    stalled,
    torch,
    values,
)
from test_sharing import pickled, receiver

SIZES = [100, MIB, 3 * MIB + 1, 70 * MIB]


def model(name: str, first: int = 1, device: int = 0) -> list[torch.Tensor]:
    with tidegate.group(name):
        return [filled(size, value, device) for value, size in enumerate(SIZES, first)]


def contents(tensors: list[torch.Tensor]) -> list[int]:
    return [value for tensor in tensors for value in values(tensor)]


def chain_of(source: torch.Tensor, pool: object = None) -> tuple[torch.cuda.CUDAGraph, torch.Tensor]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        result = source.clone().clone().clone()
    return graph, result


def figures() -> tuple[int, int]:
    """The allocated and the reserved bytes, which the snapshot, tidegate and the driver must agree with."""
    stats, segments = torch.cuda.memory_stats(), torch.cuda.memory_snapshot()
    for total, key in [("allocated_size", "allocated"), ("active_size", "active"), ("total_size", "reserved")]:
        assert sum(segment[total] for segment in segments) == stats[f"{key}_bytes.all.current"]
    assert stats["segment.all.current"] == len(segments)
    assert torch.cuda.memory_reserved() == tidegate.stats().held_bytes == cuda.stand_in_used(0)
    return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()


def figures_before_groups() -> tuple[int, int]:
    """In PyTorch 2.11, entering the first group allocates the generator's state for graphs."""
    torch.cuda.init()
    with tidegate.group("unused"):
        return figures()


@pytest.mark.parametrize(("discard", "expected"), [(False, [1, 2, 3, 4]), (True, [0] * 4)])
def test_a_group_gives_up_its_memory_and_takes_it_back(discard: bool, expected: list[int]) -> None:
    bystander, before = filled(100, 9), figures_before_groups()
    tensors = model("a")
    awake = figures()
    for _ in range(2):
        tidegate.sleep("a", discard=discard)
        tidegate.sleep("a")
        assert (figures(), values(bystander)) == (before, [9])
        assert tidegate.stats().sleeping_bytes == awake[0] - before[0]
        assert not any(is_mapped(tensor.data_ptr()) for tensor in tensors)
        tidegate.wake("a")
        tidegate.wake("a")
        assert (figures(), tidegate.stats().sleeping_bytes, contents(tensors)) == (awake, 0, expected)


def test_a_group_has_what_its_thread_allocates_in_its_innermost_context() -> None:
    with tidegate.group("outer"):
        with pytest.raises(ZeroDivisionError), tidegate.group("inner"):
            _ = (inner := block(1), 1 / 0)
        with ThreadPoolExecutor() as threads:
            elsewhere = threads.submit(block, 1).result()
        ours = [block(1), made_on(external_stream(), 1)]
    after = block(1)
    tidegate.sleep("outer")
    assert [is_mapped(it.data_ptr()) for it in (*ours, inner, elsewhere, after)] == [False, False, True, True, True]


@since("2.16", "lazy clones that ask the allocator")
def test_a_lazy_clone_outside_a_group_stays_awake() -> None:
    clone = model("a")[0]._lazy_clone()
    tidegate.sleep("a")
    assert values(clone) == [1]


def test_gradients_are_in_the_group_of_their_backward_pass() -> None:
    with tidegate.group("a"):
        weights, threads = block(4096).view(torch.float32).requires_grad_(), []
        result = weights.clone()
        result.register_hook(lambda _: threads.append(threading.get_ident()))
        result.backward(ones := block(4096).view(torch.float32))
    tidegate.sleep("a")
    assert threads == [threading.get_ident()]
    assert not any(is_mapped(tensor.data_ptr()) for tensor in (weights.grad, ones))


@pytest.mark.parametrize("discard", [False, True])
@pytest.mark.parametrize("size", [100, 5 * MIB + 1])
def test_a_graph_sleeps_with_its_pool_and_replays_afterwards(size: int, discard: bool) -> None:
    source, before = filled(size, 1), figures_before_groups()
    with tidegate.group("a"):
        graph, result = chain_of(source)
    torch.cuda.empty_cache()
    awake, pool = figures(), torch.cuda.memory_snapshot(graph.pool())
    tidegate.sleep("a", discard=discard)
    assert (figures(), torch.cuda.memory_snapshot(graph.pool())) == (before, [])
    source.copy_(filled(size, 2))
    torch.cuda.empty_cache()
    tidegate.wake("a")
    assert (figures(), torch.cuda.memory_snapshot(graph.pool())) == (awake, pool)
    graph.replay()
    assert values(result) == [2]


def test_a_pool_that_is_shared_with_a_group_gives_other_graphs_none_of_its_memory() -> None:
    source = filled(3 * MIB, 1)
    with tidegate.group("a"):
        first, _ = chain_of(source)
    second, result = chain_of(source, first.pool())
    tidegate.sleep("a")
    second.replay()
    assert values(result) == [1]


def test_what_pytorch_makes_once_for_every_model_does_not_sleep_with_one() -> None:
    # From 2.15, PyTorch keeps cuBLAS's workspaces only if it is asked to.
    os.environ["TORCH_CUBLAS_WORKSPACE_CACHE"] = "1"

    def workspace() -> int:
        torch.cuda.current_blas_handle()
        return ctypes.c_void_p.in_dll(cuda, "stand_in_workspace").value

    with tidegate.group("a"):
        first = workspace()
        with tidegate.group("b"):
            second = workspace()
        assert workspace() == first
        graph, _ = chain_of(filled(100, 1))
    tidegate.sleep("a")
    tidegate.sleep("b")
    # Only in 2.11 does the generator have two tensors that all graphs share.
    assert torch.cuda.memory_stats()["allocation.all.current"] == (2 if torch.__version__ < "2.12" else 0)
    assert [is_mapped(address) for address in (first, second, workspace())] == [False, False, True]
    assert graph.pool()


@pytest.mark.parametrize("is_woken_first", [False, True])
def test_tensors_and_graphs_can_be_dropped_while_they_sleep(is_woken_first: bool) -> None:
    before, tensors = figures_before_groups(), model("a")
    with tidegate.group("a"):
        graph, result = chain_of(tensors[2])
    tidegate.sleep("a")
    survivor = tensors.pop(1)
    del tensors, graph, result
    if is_woken_first:
        tidegate.wake("a")
    torch.cuda.empty_cache()
    tidegate.wake("a")
    assert (figures(), values(survivor)) == ((before[0] + MIB, before[1] + 2 * MIB), [2])
    del survivor
    torch.cuda.empty_cache()
    assert (figures(), tidegate.stats().sleeping_bytes) == (before, 0)


def test_a_wake_that_does_not_fit_raises_and_leaves_the_group_asleep_and_whole() -> None:
    limit(128 * MIB)
    first = model("a")
    tidegate.sleep("a")
    second, before = model("b", 5), figures()
    with pytest.raises(torch.OutOfMemoryError, match=r"CUDA out of memory.*'a'.*limit 128\.0 MiB"):
        tidegate.wake("a")
    assert (figures(), torch.cuda.memory_stats()["num_ooms"]) == (before, 1)
    tidegate.sleep("b")
    tidegate.wake("a")
    assert contents(first) == [1, 2, 3, 4]
    assert not is_mapped(second[0].data_ptr())


def test_what_a_group_has_freed_serves_it_again_and_then_anything_that_fits() -> None:
    limit(GIB)
    with tidegate.group("a"):
        assert len({block(900 * MIB).data_ptr() for _ in range(3)}) == 1
        block(901 * MIB)
    graph = torch.cuda.CUDAGraph()
    with tidegate.group("b"), torch.cuda.graph(graph):
        block(902 * MIB)
    del graph
    assert block(903 * MIB).numel() == 903 * MIB


def test_a_sleep_waits_for_every_stream_and_so_does_a_trim() -> None:
    tensors, side = model("a"), external_stream()
    queue_job(side)
    note_free(tensors[3])
    del tensors[3]
    torch.cuda.empty_cache()
    assert cuda.stand_in_early_unmaps() == 0
    tensors.pop().record_stream(side)
    with ThreadPoolExecutor() as threads:
        with stalled(side):
            sleep = threads.submit(tidegate.sleep, "a")
            with pytest.raises(TimeoutError):
                sleep.result(timeout=0.5)
            assert is_mapped(tensors[0].data_ptr())
        sleep.result()
    assert figures()[0] < MIB


def test_a_group_on_two_cards_wakes_on_both_or_on_neither() -> None:
    tensors = [*model("a"), *model("a", 5, device=1)]
    tensors[0].to(1)
    tidegate.sleep("a")
    rival = block(8 * GIB - 10 * MIB, 1)
    with pytest.raises(torch.OutOfMemoryError):
        tidegate.wake("a")
    assert not any(is_mapped(tensor.data_ptr()) for tensor in tensors)
    del rival
    tidegate.wake("a")
    assert contents([tensor.to(1 - tensor.device.index) for tensor in tensors]) == list(range(1, 9))


def test_misuse_raises_and_changes_nothing() -> None:
    tensors = model("a")
    with pytest.raises(KeyError, match=r"no group 'b'.*\['a'\]"):
        tidegate.sleep("b")
    with pytest.raises(TypeError, match="string"), tidegate.group(1):
        pass
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        with pytest.raises(RuntimeError, match="`a` cannot sleep while a CUDA graph is being captured"):
            tidegate.sleep("a")
        copy = tensors[0].clone()
    graph.replay()
    assert (values(copy), figures()[0] > sum(SIZES)) == ([1], True)

    tidegate.sleep("a")
    for device in (0, 1):
        with pytest.raises(RuntimeError, match="`a` is asleep"), tidegate.group("a"):
            block(1, device)
    with pytest.raises(RuntimeError, match="asleep"):
        pickled(tensors[0])
    tidegate.wake("a")
    assert contents(tensors) == [1, 2, 3, 4]


@pytest.mark.without_tidegate
def test_groups_need_the_adapter() -> None:
    install_hooks()
    with pytest.raises(RuntimeError, match="without groups"), tidegate.group("a"):
        pass


@pytest.mark.without_tidegate
def test_a_group_stays_awake_while_it_has_a_tensor_that_was_sent() -> None:
    def read(pipe: Connection) -> None:
        tensor = pipe.recv()
        pipe.send(values(tensor))
        pipe.recv()
        del tensor

    pipe = receiver(read)
    tensors = model("a")
    pipe.send(tensors.pop(2))
    assert pipe.recv() == [3]
    with pytest.raises(RuntimeError, match="sent to another process"):
        tidegate.sleep("a")
    assert contents(tensors) == [1, 2, 4]
    pipe.send("drop it")
    pipe.recv()
    tidegate.sleep("a")
    assert not is_mapped(tensors[0].data_ptr())


def test_replay_reads_a_snapshot_of_models_that_take_turns(tmp_path: Path) -> None:
    torch.cuda.memory._record_memory_history(stacks="python")
    live = []
    for name in "ab":
        live.append(model(name))
        with tidegate.group(name):
            live.append(chain_of(live[-1][1]))
        tidegate.sleep(name)
    tidegate.wake("a")
    tidegate.sleep("a", discard=True)
    tidegate.wake("b")
    torch.cuda.memory._dump_snapshot(path := tmp_path / "snapshot.pickle")
    assert "total_reserved" in torch.cuda._memory_viz.segsum(torch.cuda.memory._snapshot())

    os.environ["TIDEGATE_DEVICE"] = "sim"
    command = [os.environ["TIDEGATE_BIN"], "replay", path, "--json", "--limit", "96MiB"]
    replay = subprocess.run(command, capture_output=True, text=True)
    assert (replay.returncode, replay.stderr) == (0, "")
    # In these versions, every graph keeps two numbers for the generator.
    random_state = 16 if "2.12" <= torch.__version__ < "2.14" else 0
    report, stats, one = json.loads(replay.stdout), torch.cuda.memory_stats(), sum(SIZES) + MIB + random_state
    assert report["peak_live_bytes"] == stats["requested_bytes.all.peak"] < 2 * sum(SIZES)
    assert report["recorded_peak_held_bytes"] == torch.cuda.max_memory_reserved()
    assert report["recorded_end"]["live_bytes"] == stats["requested_bytes.all.current"]
    assert report["groups"] == [
        {"name": "a", "sleeps": 2, "peak_sleeping_bytes": one, "sleeping_bytes": one},
        {"name": "b", "sleeps": 1, "peak_sleeping_bytes": one, "sleeping_bytes": 0},
    ]
