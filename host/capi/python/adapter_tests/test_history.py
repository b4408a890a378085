"""Memory history and snapshots."""

import json
import os
import random
import subprocess
import time
from pathlib import Path
from typing import Any

import pytest

from support import GIB, MIB, block, limit, on_both, since, stalled, torch


@pytest.mark.without_tidegate
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"context": "alloc"},
        {"context": "state"},
        {"context": None},
        {"enabled": "state"},
        {"max_entries": 2},
        {"skip_actions": ["free_requested"]},
    ],
    ids=str,
)
def test_a_history_is_that_of_pytorchs_own_allocator(options: dict[str, Any]) -> None:
    def program() -> Any:
        warm = block(1)
        torch.cuda.memory._record_memory_history(stacks="python", **options)
        began = time.time()
        torch.cuda.memory._set_memory_metadata("mine")
        kept = block(1000)
        block(2000)
        snapshot = torch.cuda.memory._snapshot()
        trace = snapshot["device_traces"][0]
        assert all(began - 1 < event["time_us"] / 1e6 < time.time() + 1 for event in trace)

        def is_ours(entry: dict[str, Any]) -> bool:
            return any(frame["name"] == "program" for frame in entry.get("frames", []))

        events = [(event["action"], event["size"], event["user_metadata"], is_ours(event)) for event in trace]
        blocks = {part["address"]: is_ours(part) for part in snapshot["segments"][0]["blocks"]}
        torch.cuda.memory._record_memory_history(None)
        block(1)
        after = torch.cuda.memory._snapshot()["device_traces"]
        return sorted(snapshot), events, blocks[warm.data_ptr()], blocks[kept.data_ptr()], after

    ours, theirs = on_both(program)
    assert ours == theirs


def test_annotations_and_refusals_are_recorded() -> None:
    torch.cuda.memory._record_memory_history(global_record_annotations=True)
    with torch.profiler.record_function("step"), pytest.raises(torch.OutOfMemoryError):
        block(9 * GIB)
    snapshot = torch.cuda.memory._snapshot()
    (refusal,) = snapshot["device_traces"][0]
    assert (refusal["action"], refusal["size"], refusal["device_free"]) == ("oom", 9 * GIB, 8 * GIB)
    start, end = snapshot["external_annotations"]
    assert (start["name"], start["stage"], end["stage"]) == ("step", "START", "END")
    assert start["time_us"] <= refusal["time_us"] <= end["time_us"]


@since("2.12", "_allocation_traceback")
@pytest.mark.without_tidegate
@pytest.mark.parametrize("context", ["all", "state", None])
def test_a_live_block_has_the_stack_of_its_allocation(context: str | None) -> None:
    def program() -> list[object]:
        early = block(1)
        torch.cuda.memory._record_memory_history(stacks="python", context=context)
        kept = block(1000)
        addresses = kept.data_ptr(), early.data_ptr(), block(1000).data_ptr(), 512
        stacks = map(torch.cuda.memory._allocation_traceback, addresses)
        return [stack and [frame["name"] for frame in stack[:2]] for stack in stacks]

    ours, theirs = on_both(program)
    assert ours == theirs == [context and ["block", "program"], None, None, None]


@since("2.14", "_annotate_tensor")
@pytest.mark.without_tidegate
@pytest.mark.parametrize("options", [{}, {"context": "state"}, {"skip_actions": ["annotate"]}], ids=str)
def test_a_live_block_can_be_annotated(options: dict[str, Any]) -> None:
    def program() -> list[object]:
        memory, kept = torch.cuda.memory, block(1000)
        memory._annotate_tensor(kept, "too early")
        memory._record_memory_history(stacks="python", **options)
        memory._set_memory_metadata("mine")
        memory._annotate_tensor(kept[10:], "saved")
        with pytest.raises(RuntimeError, match="live"):
            torch._C._cuda_annotateMemory(block(1).data_ptr(), "too late")
        trace = memory._snapshot()["device_traces"][0]
        events = [
            (it["action"], it["addr"] == kept.data_ptr(), it["size"], it["user_metadata"], bool(it.get("frames")))
            for it in trace
        ]
        return [torch._C._cuda_memoryMetadataSupported(), *events]

    ours, theirs = on_both(program)
    assert ours == theirs
    assert (ours[1][:4] == ("annotate", True, 1000, "saved")) == ("skip_actions" not in options)


@since("2.14", "a history of pinned memory")
@pytest.mark.without_tidegate
def test_a_snapshot_has_pinned_memory_too() -> None:
    def program() -> list[object]:
        torch.cuda.memory._record_memory_history(stacks="python", record_pinned_host_memory=True)
        _kept = torch.empty(1000, dtype=torch.uint8, pin_memory=True)
        snapshot = torch.cuda.memory._snapshot()
        return [len(snapshot["host_segments"]), [event["action"] for event in snapshot["host_traces"]]]

    ours, theirs = on_both(program)
    assert ours == theirs == [1, ["segment_alloc", "alloc"]]


def busy_history() -> list[torch.Tensor]:
    """With pages that are given back, pools that come and go, and blocks that wait."""
    torch.cuda.memory._record_memory_history(stacks="python")
    limit(GIB)
    chance, live, streams = random.Random(2), [], [torch.cuda.default_stream(), torch.cuda.Stream()]
    for _ in range(6):
        pool = torch.cuda.MemPool()
        torch.cuda.empty_cache()
        for _ in range(500):
            while sum(tensor.nbytes for tensor in live) > 400 * MIB or (live and chance.random() < 0.4):
                live.pop(chance.randrange(len(live))).record_stream(chance.choice(streams))
            with torch.cuda.stream(chance.choice(streams)):
                live.append(block(int(2 ** chance.uniform(8, 28))))
        with torch.cuda.use_mem_pool(pool):
            live += [block(size) for size in (100, 3 * MIB + 1, 5 * MIB)]
    return live


def test_a_history_leads_from_nothing_to_its_snapshot() -> None:
    live, side = busy_history(), torch.cuda.Stream()
    with stalled(side):
        live.pop().record_stream(side)
        snapshot = torch.cuda.memory._snapshot()

    def joined(runs: Any) -> list[tuple[int, int]]:
        whole: list[tuple[int, int]] = []
        for start, end in sorted(runs):
            assert not whole or whole[-1][1] <= start, "memory is mapped twice"
            whole.append((whole.pop()[0] if whole and whole[-1][1] == start else start, end))
        return whole

    mapped, active = [], {}
    for event in snapshot["device_traces"][0]:
        start, end = event["addr"], event["addr"] + event["size"]
        around = [(first, last) for first, last in mapped if first <= start and end <= last]
        is_in_use = any(first < end and start < last for first, last in active.items())
        match event["action"]:
            case "segment_map":
                mapped = joined([*mapped, (start, end)])
            case "segment_unmap":
                assert not is_in_use
                ((first, last),) = around
                mapped = [
                    run for run in [*mapped, (first, start), (end, last)] if run[0] < run[1] and run not in around
                ]
            case "alloc":
                assert around
                assert not is_in_use
                active[start] = end
            case "free_completed":
                del active[start]

    segments, stats = snapshot["segments"], torch.cuda.memory_stats()
    assert joined(mapped) == joined((it["address"], it["address"] + it["total_size"]) for it in segments)
    parts = [part for segment in segments for part in segment["blocks"]]
    assert sorted(active) == [part["address"] for part in parts if part["state"] != "inactive"]
    assert sum(part["size"] for part in parts) == stats["reserved_bytes.all.current"]
    assert stats["segment.all.current"] == len(segments)
    assert stats["num_device_free"] > 6, "no page was given back"


def test_a_snapshot_opens_in_pytorchs_tools_and_in_replay(tmp_path: Path) -> None:
    live, path = busy_history(), tmp_path / "snapshot.pickle"
    if torch.__version__ >= "2.14":
        torch.cuda.memory._annotate_tensor(live[0], "saved")
    torch.cuda.memory._dump_snapshot(path)
    snapshot = torch.cuda.memory._snapshot()
    assert "total_reserved" in torch.cuda._memory_viz.segsum(snapshot)
    assert "cudaMalloc" not in torch.cuda._memory_viz.trace(snapshot)

    os.environ["TIDEGATE_DEVICE"] = "sim"
    replay = subprocess.run([os.environ["TIDEGATE_BIN"], "replay", path, "--json"], capture_output=True, text=True)
    assert (replay.returncode, replay.stderr) == (0, "")
    report = json.loads(replay.stdout)
    assert (report["allocations"], report["warnings"]) == (torch.cuda.memory_stats()["allocation.all.allocated"], [])
    assert report["recorded_peak_held_bytes"] == torch.cuda.max_memory_reserved()
    assert report["recorded_end"]["live_bytes"] == sum(tensor.nbytes for tensor in live)
