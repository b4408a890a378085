"""CUDA graphs, and the checkpoints of `torch.compile`. The stand-in replays copies, so the graphs are of those."""

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest

from support import (
    GIB,
    MIB,
    block,
    cuda,
    external_stream,
    filled,
    is_mapped,
    limit,
    made_on,
    on_both,
    overlap,
    since,
    stalled,
    torch,
    values,
)


@pytest.mark.parametrize("size", [100, 40 * MIB])
def test_a_graph_keeps_its_temporaries_to_itself_until_it_has_gone(size: int) -> None:
    source, graph = filled(size, 1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = source
        for _ in range(20):
            result = result.clone()
    assert sum(segment["total_size"] for segment in torch.cuda.memory_snapshot(graph.pool())) == max(2 * size, 2 * MIB)

    torch.cuda.empty_cache()
    bystanders = [filled(size, 9) for _ in range(4)]
    source.copy_(filled(size, 2))
    graph.replay()
    assert [values(tensor) for tensor in (result, *bystanders)] == [[2], [9], [9], [9], [9]]

    del graph, source, bystanders
    torch.cuda.empty_cache()
    assert values(result) == [2]
    del result
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == cuda.stand_in_used(0) == 0


def test_graphs_that_share_a_pool_need_only_what_the_largest_does() -> None:
    pool, graphs = torch.cuda.graph_pool_handle(), [torch.cuda.CUDAGraph() for _ in range(3)]
    for graph, size in zip(graphs, [300, 100, 200], strict=True):
        with torch.cuda.graph(graph, pool=pool):
            block(size * MIB)
    assert sum(segment["total_size"] for segment in torch.cuda.memory_snapshot(pool)) == 300 * MIB


def test_a_dead_graphs_memory_outlasts_a_replay_on_any_stream_and_then_serves_others() -> None:
    limit(GIB)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        start = block(768 * MIB).data_ptr()
    del graph
    with ThreadPoolExecutor() as threads:
        with stalled(torch.cuda.Stream()):
            request = threads.submit(block, 768 * MIB)
            with pytest.raises(TimeoutError):
                request.result(timeout=0.5)
            assert is_mapped(start)
        assert request.result().numel() == 768 * MIB


def test_a_block_that_a_forked_stream_uses_is_not_reused_within_the_capture() -> None:
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        first = block(4 * MIB)
        start = first.data_ptr()
        side.wait_stream(torch.cuda.current_stream())
        first.record_stream(side)
        del first
        assert not overlap(start, 4 * MIB, block(4 * MIB))
        with torch.cuda.stream(side):
            assert not overlap(start, 8 * MIB, block(4 * MIB))
    with torch.cuda.graph(torch.cuda.CUDAGraph(), pool=graph.pool()):
        assert block(8 * MIB).data_ptr() == start


@pytest.mark.parametrize("mode", ["global", "thread_local"])
def test_another_threads_allocations_do_not_spoil_a_capture(mode: str) -> None:
    streams = [torch.cuda.Stream(), external_stream(), torch.cuda.default_stream()]
    home, source, graph = external_stream(), filled(100, 1), torch.cuda.CUDAGraph()

    def churn() -> None:
        for size in range(1, 40):
            with torch.cuda.stream(streams[size % 3]):
                block(size * 3 * MIB).record_stream(streams[size % 2])
        source.record_stream(home)
        torch.cuda.empty_cache()
        torch.cuda.memory_stats()

    with torch.cuda.graph(graph, stream=home, capture_error_mode=mode), ThreadPoolExecutor() as threads:
        threads.submit(churn).result()
        result = source.clone()
    source.copy_(filled(100, 2))
    graph.replay()
    assert values(result) == [2]


def test_a_capture_gets_memory_that_was_freed_before_it_and_never_waits_for_what_was_freed_in_it() -> None:
    limit(GIB)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        doomed = block(400 * MIB)
        block(600 * MIB)
        graph.capture_begin()
        kept = block(600 * MIB)
        del doomed
        for size in (300 * MIB, 420 * MIB):
            with pytest.raises(torch.OutOfMemoryError):
                block(size)
        graph.capture_end()
    assert block(400 * MIB).numel() + kept.numel() == 1000 * MIB


def test_memory_moves_between_streams_again_after_a_capture_has_failed() -> None:
    limit(GIB)
    with torch.cuda.stream(torch.cuda.Stream()):
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        assert cuda.cudaDeviceSynchronize() != 0
        with pytest.raises(RuntimeError, match="capture"):
            graph.capture_end()
        block(768 * MIB)
    assert block(768 * MIB).numel() == 768 * MIB


def test_captures_come_and_go_while_other_threads_allocate() -> None:
    stop, capture_stream = threading.Event(), torch.cuda.Stream()
    limit(GIB)

    def churn(number: int) -> int:
        rounds = 0
        with torch.cuda.stream(torch.cuda.Stream() if number else external_stream()):
            while not stop.is_set():
                size, rounds = (rounds % 7 + 1) * 700_000, rounds + 1
                tensor = filled(size, number)
                if rounds % 50 == 0:
                    tensor.record_stream(torch.cuda.default_stream())
                    torch.cuda.empty_cache()
                assert values(tensor) == [number]
        return rounds

    with ThreadPoolExecutor() as threads, torch.cuda.stream(capture_stream):
        churners = [threads.submit(churn, number) for number in range(3)]
        try:
            for number in range(200):
                source, graph = filled(2 * MIB + number, number), torch.cuda.CUDAGraph()
                graph.capture_begin(capture_error_mode="thread_local")
                result = source.clone().clone()
                graph.capture_end()
                graph.replay()
                assert values(result) == [number]
        finally:
            stop.set()
    assert all(churner.result() > 0 for churner in churners)


@since("2.16", "lazy clones that follow streams and captures")
@pytest.mark.without_tidegate
def test_a_lazy_clone_shares_memory_only_where_it_does_on_pytorchs_own_allocator() -> None:
    def is_lazy(tensor: torch.Tensor) -> bool:
        return torch._C._is_cow_tensor(tensor._lazy_clone())

    def program() -> list[object]:
        source, graph = filled(100, 1), torch.cuda.CUDAGraph()
        with torch.cuda.use_mem_pool(_pool := torch.cuda.MemPool()):
            pooled = block(100)
        seen = [is_lazy(block(100)), is_lazy(made_on(torch.cuda.Stream(), 100)), is_lazy(pooled)]
        with torch.cuda.graph(graph):
            seen.append(is_lazy(block(100)))
            earlier, result = source.clone(), source.clone()._lazy_clone()
            copy = result._lazy_clone()
            assert copy.data_ptr() != result.data_ptr()
        with torch.cuda.graph(torch.cuda.CUDAGraph(), pool=graph.pool()):
            seen.append(is_lazy(earlier))
        source.copy_(filled(100, 2))
        graph.replay()
        return [*seen, values(copy)]

    ours, theirs = on_both(program)
    assert ours == theirs == [True, False, False, True, False, [2]]


def test_the_trees_of_reduce_overhead_branch_from_a_checkpoint() -> None:
    from torch._inductor import config, cudagraph_trees

    config.triton.slow_path_cudagraph_asserts = config.triton.fast_path_cudagraph_asserts = True
    # Inputs are copied in by a kernel, which the stand-in would not run.
    torch._foreach_copy_ = lambda targets, sources: list(map(torch.Tensor.copy_, targets, sources))
    size, calls = 3 * MIB, []

    def graphed(copies: int) -> Any:
        def model(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
            calls.append(copies)
            source = inputs.pop()
            return [source.clone().clone() for _ in range(copies)]

        options = {"device_index": 0, "is_backward": False, "is_inference": True, "stack_traces": [None] * copies}
        return cudagraph_trees.cudagraphify_impl(model, [block(size)], (), **options)

    trunk, branches = graphed(2), [graphed(3), graphed(4)]
    for step in range(1, 13):
        torch.compiler.cudagraph_mark_step_begin()
        kept = trunk([filled(size, step)])[0]
        results = branches[step > 4 and step % 2]([filled(size, step + 100)])
        assert [values(tensor) for tensor in (kept, *results)] == [[step]] + [[step + 100]] * len(results)
        del kept, results
    assert cudagraph_trees.get_container(0).tree_manager.debug_checkpointing_counter > 0
    assert sorted(calls) == [2, 2, 3, 3, 4, 4], "each is warmed up once, recorded once, and then replayed"


def test_a_checkpoint_put_back_on_memory_that_now_serves_large_blocks_leaves_the_figures_right() -> None:
    torch.cuda.init()
    pool, calls = torch.cuda.graph_pool_handle(), torch._C

    def block_in_pool(size: int) -> torch.Tensor:
        calls._cuda_beginAllocateCurrentThreadToPool(0, pool)
        tensor = block(size)
        calls._cuda_endAllocateToPool(0, pool)
        return tensor

    small = block_in_pool(512)
    start, checkpoint = small.data_ptr(), calls._cuda_getCheckpointState(0, pool)
    del small
    calls._cuda_releasePool(0, pool)
    torch.cuda.empty_cache()
    assert block_in_pool(2 * MIB).data_ptr() == start

    calls._cuda_setCheckpointPoolState(0, checkpoint, [], [])
    torch.cuda.caching_allocator_delete(start)
    figures = torch.cuda.memory_stats()
    assert [figures[f"allocated_bytes.{size}_pool.current"] for size in ("small", "large")] == [0, 0]
