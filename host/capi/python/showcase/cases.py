"""What each case shows, and how it is judged. The work on the GPU is in `jobs/`."""

import math
import os
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

from harness import CaseError, Child, Trial, require, together

MIB = 2**20

MOST_STEP_TIME = 1.01
ROUNDS = 48
# Of 48 sorted samples, the 17th from each end bound the true median with 97% confidence.
CONFIDENCE_RANK = 17

# GraphSAGE's limit, over the most bytes that its tensors have at once.
HEADROOM = 1.1

BATCH_LIMIT = 8192 * MIB


def training(job: str, trial: Trial) -> None:
    """The losses equal those on PyTorch's own allocator, and a step takes at most 1% longer."""
    children = [trial.start(job, "tidegate"), trial.start(job, "default")]
    warm_ups, rounds = together(children), alternating_rounds(trial, children)

    ours, theirs = ([each["step_seconds"] for each in results] for results in rounds)
    trial.note(f"step: {median(ours) * 1e3:.2f} ms on tidegate, {median(theirs) * 1e3:.2f} ms on the default")
    ratio = ratio_of(trial, ours, theirs)
    our_held, their_held = (results[-1]["peak_held"] // MIB for results in rounds)
    trial.note(f"peak held: {our_held} MiB on tidegate, {their_held} MiB on the default")

    runs = ([warm_up, *results] for warm_up, results in zip(warm_ups, rounds, strict=True))
    require_same_losses(trial, *([loss for each in run for loss in each["losses"]] for run in runs))
    require(ratio <= MOST_STEP_TIME, f"a step takes more than {MOST_STEP_TIME} times as long")


def record_stream(trial: Trial) -> None:
    """A delayed read on a second stream is right with `record_stream`, and wrong without."""
    child = trial.start("jobs.streams.delayed_reads", "tidegate")
    unprotected, protected = child.step(), child.step()
    for name, read in (("without", unprotected), ("with", protected)):
        trial.note(f"{name} record_stream: {read['wrong']} of {read['elements']} elements were overwritten")
    require(unprotected["wrong"] > 0, "the read was right without record_stream, so this shows nothing")
    require(protected["wrong"] == 0, "record_stream did not protect the read")
    require(protected["was_delayed"], "the host or the writes waited for the second stream")


def ddp(trial: Trial) -> None:
    """DistributedDataParallel over NCCL, with one rank, trains as it does on PyTorch's own allocator."""
    ours, theirs = together([trial.start("jobs.distributed.train", name) for name in ("tidegate", "default")])
    require_same_losses(trial, ours, theirs)
    require(ours[-1] < ours[0], "the loss did not fall")


def graphsage(trial: Trial) -> None:
    """A job finishes under a limit at which PyTorch's default allocator runs out of memory.

    The limit comes from PyTorch's own count of live bytes in a run with no limit, and each allocator is
    held to it by the same call. Expandable segments are not the default, so they are only reported.
    """
    job = "jobs.graphsage.train"
    unlimited = trial.start(job, "default")
    limited = {name: trial.start(job, name) for name in ("tidegate", "default", "expandable")}
    free_run = unlimited.step(None)
    unlimited.dismiss()
    live, held = free_run["peak_live"], free_run["peak_held"]
    limit = int(HEADROOM * live)
    trial.note(f"with no limit: {live // MIB} MiB live at the peak, and the default allocator holds {held // MIB} MiB")
    trial.note(f"limit: {limit // MIB} MiB, {HEADROOM} times the live bytes")

    runs = dict(zip(limited, together(list(limited.values()), limit), strict=True))
    for name, run in runs.items():
        ending = f"; then {run['error'][:480]}" if run["error"] else ""
        trial.note(f"{name}: {run['steps']} of {free_run['steps']} steps, {run['peak_held'] // MIB} MiB held{ending}")
    require(free_run["error"] is None, "the job does not fit on this card")
    require(runs["tidegate"]["error"] is None, "tidegate ran out of memory")
    require(runs["tidegate"]["peak_held"] <= limit, "tidegate held more than the limit")
    # Sums over edges are atomic, so their order, and the last digits, differ from run to run.
    our_loss, their_loss = runs["tidegate"]["mean_loss"], free_run["mean_loss"]
    trial.note(f"mean loss: {our_loss:.4f} on tidegate, {their_loss:.4f} with no limit")
    require(math.isclose(our_loss, their_loss, rel_tol=0.01), "the losses differ by more than 1%")
    require(runs["default"]["error"] is not None, "the default allocator finished too")


def out_of_memory(trial: Trial) -> None:
    """Running out of memory raises with tidegate's figures, and the program goes on."""
    outcome = trial.start("jobs.refusals.out_of_memory", "default").step()
    for place in ("forward", "backward"):
        trial.note(f"{place}: {outcome[place]}")
        figures = ("OutOfMemoryError", "tidegate: out of memory", "asked for 2.0 GiB", "limit 1.0 GiB")
        require(all(figure in outcome[place] for figure in figures), "the exception lacks tidegate's figures")
    require(outcome["went_on"], "the program could not go on")
    trial.note(f"held: {outcome['held'] // MIB} MiB, and {outcome['held_emptied'] // MIB} MiB after empty_cache")
    require(outcome["held_emptied"] < outcome["held"] / 2, "empty_cache did not give the memory back")


def same(job: str, trial: Trial) -> None:
    """A job gives what it gives on PyTorch's own allocator, and nothing that it checks is false."""
    ours, theirs = together([trial.start(job, name) for name in ("tidegate", "default")])
    if "seconds" in ours:
        trial.note(f"seconds: {ours.pop('seconds'):.3f} on tidegate, {theirs.pop('seconds'):.3f} on the default")
    trial.note(str(ours))
    require(ours == theirs, f"the default allocator gives {theirs}")
    require(not any(value is False for value in ours.values()), "a check fails on both")


def no_device_wait(trial: Trial) -> None:
    """A step waits for no other stream. Only running out of memory and emptying the cache may."""
    for claim, holds in trial.start("jobs.streams.beside_a_stall", "tidegate").step().items():
        require(holds, f"it is not so that {claim}")


def sleep(trial: Trial) -> None:
    """Two models, each with a captured graph, answer in turn under a limit that holds one."""
    outcome = trial.start("jobs.sleep.in_turn", "tidegate").step()
    trial.note("for 1 GiB: " + ", ".join(f"{name} {time * 1e3:.0f} ms" for name, time in outcome["seconds"].items()))
    for claim, holds in outcome["claims"].items():
        require(holds, f"it is not so that {claim}")


def hazards(trial: Trial) -> None:
    """Programs that rest on PyTorch's rule for streams are right, as on its own allocator, and a racy one is wrong."""
    names = ("tidegate", "default")
    faults = []
    for name, outcomes in zip(names, together([trial.start("jobs.hazards.run_all", n) for n in names]), strict=True):
        racy = outcomes.pop("racy_creation_stream_allocates")
        wrong = [f"{hazard} on {name}: {outcome}" for hazard, outcome in outcomes.items() if outcome]
        trial.note(f"{name}: {len(outcomes) - len(wrong)} of {len(outcomes)} right; the racy one: {racy or 'right'}")
        faults += wrong if racy.endswith("values") else [*wrong, f"no race showed on {name}, so this shows nothing"]
    require(not faults, "\n".join(faults))


def torchrun(trial: Trial) -> None:
    """A script that does not know of tidegate runs on it."""
    output = trial.start("jobs.processes.under_torchrun", "default").step()
    trial.note(output)
    require(output.endswith("tidegate 4.0"), "the script did not run on tidegate")


def empty(trial: Trial) -> None:
    """`torch.empty` and its free are faster than on PyTorch's own allocator."""
    children = [trial.start("jobs.costs.empty", name) for name in ("tidegate", "default")]
    together(children)
    ours, theirs = alternating_rounds(trial, children)
    trial.note(f"{median(ours) * 1e6:.2f} us on tidegate, {median(theirs) * 1e6:.2f} us on the default")
    require(ratio_of(trial, ours, theirs) < 1, "it is no faster")


def largest_batch(job: str, trial: Trial) -> None:
    """Under one limit, the largest batch that fits is not smaller than on both of PyTorch's allocators."""
    names = ("tidegate", "default", "expandable")
    ours, *theirs = batches = together([trial.start(job, name) for name in names], BATCH_LIMIT)
    trial.note(f"under {BATCH_LIMIT // MIB} MiB: {dict(zip(names, batches, strict=True))}")
    require(ours >= min(theirs), "tidegate's is the smallest")


def too_late(trial: Trial) -> None:
    """Installing after CUDA has been used says so, and leaves PyTorch working."""
    outcome = trial.start("jobs.refusals.too_late", "default").step()
    trial.note(outcome["error"])
    require("too late" in outcome["error"], "the error does not say that it is too late")
    require(outcome["went_on"], "the program could not go on")


def alternating_rounds(trial: Trial, children: list[Child]) -> list[list[Any]]:
    """What each child yields in each round. Each goes first in every other round, so that a drift falls on both."""
    trial.have_card_alone()
    # The host sets the pace of some jobs, and its cores differ in speed by more than the allocators do.
    for child in children:
        child.keep_to(max(os.sched_getaffinity(0)))
    rounds: dict[Child, list[Any]] = {child: [] for child in children}
    for number in range(ROUNDS):
        for child in children if number % 2 == 0 else reversed(children):
            rounds[child].append(child.step())
    return list(rounds.values())


def ratio_of(trial: Trial, ours: list[float], theirs: list[float]) -> float:
    """The median of the rounds' ratios."""
    ratios = sorted(our / their for our, their in zip(ours, theirs, strict=True))
    low, high = ratios[CONFIDENCE_RANK - 1], ratios[-CONFIDENCE_RANK]
    trial.note(f"ratio: {median(ratios):.4f} (95% interval {low:.4f} to {high:.4f}, {ROUNDS} rounds)")
    return median(ratios)


def require_same_losses(trial: Trial, ours: list[float], theirs: list[float]) -> None:
    differing = [step for step, (our, their) in enumerate(zip(ours, theirs, strict=True)) if our != their]
    trial.note(f"losses: {len(ours) - len(differing)} of {len(ours)} equal, from {ours[0]:.4f} to {ours[-1]:.4f}")
    if differing:
        step = differing[0]
        raise CaseError(f"at step {step} the loss is {ours[step]} on tidegate and {theirs[step]} on the default")
    require(all(map(math.isfinite, ours)), "a loss is not finite")


CASES: dict[str, Callable[[Trial], None]] = {
    "gpt2": partial(training, "jobs.training.gpt2"),
    "resnet": partial(training, "jobs.training.resnet"),
    "record-stream": record_stream,
    "hazards": hazards,
    "ddp": ddp,
    "graphsage": graphsage,
    "out-of-memory": out_of_memory,
    "too-late": too_late,
    "figures": partial(same, "jobs.frameworks.figures"),
    "from-pretrained": partial(same, "jobs.frameworks.from_pretrained"),
    "accelerate": partial(same, "jobs.frameworks.accelerate"),
    "lightning": partial(same, "jobs.frameworks.lightning"),
    "cudnn-benchmark": partial(same, "jobs.frameworks.cudnn_benchmark"),
    "profiler": partial(same, "jobs.frameworks.profiler"),
    "snapshot": partial(same, "jobs.history.snapshot"),
    "graph": partial(same, "jobs.graphs.whole_step"),
    "graphed-callables": partial(same, "jobs.graphs.graphed_callables"),
    "reduce-overhead": partial(same, "jobs.graphs.reduce_overhead"),
    "static-cache": partial(same, "jobs.graphs.static_cache"),
    "mem-pool": partial(same, "jobs.graphs.mem_pool"),
    "beside-a-capture": partial(same, "jobs.graphs.beside_a_capture"),
    "send": partial(same, "jobs.processes.send"),
    "send-to-another-allocator": partial(same, "jobs.processes.send_to_another_allocator"),
    "settings": partial(same, "jobs.settings.honoured"),
    "no-device-wait": no_device_wait,
    "sleep": sleep,
    "torchrun": torchrun,
    "empty": empty,
    "transformer-batch": partial(largest_batch, "jobs.costs.transformer"),
    "graphsage-batch": partial(largest_batch, "jobs.costs.graphsage"),
}
