"""Shows on a GPU that PyTorch runs on tidegate. Exits with 1 if a case fails."""

import argparse
import os
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

from cases import CASES
from harness import Card, CaseError, Trial

# Children inherit these. cuBLAS is deterministic only with a fixed workspace, and NCCL needs no network here.
ENVIRONMENT = {
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "NCCL_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}

# Either would change the allocator that tidegate is compared with.
ALLOCATOR_SETTINGS = ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"]

# This many cases fit on a card of 80 GB.
AT_ONCE = 7


def run(name: str, trial: Trial) -> bool:
    """Runs one case, prints its report in one piece, and tells whether it passed."""
    start, verdict = time.monotonic(), "FAIL"
    try:
        with trial:
            CASES[name](trial)
        verdict = "pass"
    except CaseError as failure:
        trial.note(f"failed: {failure}")
    except Exception:
        trial.note(traceback.format_exc())
    report = "".join(f"      {line}\n" for note in trial.notes for line in note.splitlines())
    print(f"{verdict}  {name} ({time.monotonic() - start:.0f} s)\n{report}", end="", flush=True)
    return verdict == "pass"


def main() -> int:
    parser = argparse.ArgumentParser(prog="showcase", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; by default all")
    parser.add_argument("--time-limit", type=float, default=150, help="seconds that a child may take to answer")
    arguments = parser.parse_args()
    names = list(dict.fromkeys(arguments.cases or CASES))
    if unknown := [name for name in names if name not in CASES]:
        parser.error(f"no case is named {unknown[0]}; use {', '.join(CASES)}")

    os.environ.update(ENVIRONMENT)
    for setting in ALLOCATOR_SETTINGS:
        os.environ.pop(setting, None)

    passed = 0
    for first in range(0, len(names), AT_ONCE):
        card, group = Card(), names[first : first + AT_ONCE]
        trials = [Trial(card, arguments.time_limit) for _ in group]
        with ThreadPoolExecutor(len(group)) as threads:
            passed += sum(threads.map(run, group, trials))
    print(f"{passed} of {len(names)} passed")
    return int(passed < len(names))


if __name__ == "__main__":
    sys.exit(main())
