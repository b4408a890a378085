"""Runs jobs in child processes, since a process has one allocator for life.

A job is a generator in `jobs/`. Its child imports it and sets the allocator at once, and then runs it
only when asked, as far as its next `yield`. So a case can make two children alternate on the GPU.
"""

import contextlib
import faulthandler
import importlib
import multiprocessing
import os
import threading
import traceback
import warnings
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal

Allocator = Literal["tidegate", "default", "expandable"]


class CaseError(Exception):
    """What a case set out to show is not so, or its child failed."""


def require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise CaseError(otherwise)


class Child:
    """A process that runs the job `module.function` on one allocator."""

    def __init__(self, job: str, allocator: Allocator, time_limit: float) -> None:
        self._name, self._time_limit = f"{job} on the {allocator} allocator", time_limit
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, job, allocator))
        self._process.start()
        theirs.close()

    def resume(self, *arguments: Any) -> None:
        """Lets the job run to its next `yield`. The first call gives it its arguments."""
        # If the child has died, `result` says how.
        with contextlib.suppress(ConnectionError):
            self._pipe.send(arguments)

    def result(self) -> Any:
        """What the job yielded."""
        require(self._pipe.poll(self._time_limit), f"{self._name} gave no answer in {self._time_limit} s")
        try:
            value, error = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(self._time_limit)
            raise CaseError(f"{self._name} died with status {self._process.exitcode}") from None
        require(error is None, f"{self._name} raised:\n{error}")
        return value

    def step(self, *arguments: Any) -> Any:
        self.resume(*arguments)
        return self.result()

    def keep_to(self, core: int) -> None:
        """Has all of its threads run on that one core."""
        for thread in Path(f"/proc/{self._process.pid}/task").iterdir():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), {core})

    def dismiss(self) -> None:
        self._pipe.close()

    def require_clean_exit(self) -> None:
        self._process.join(self._time_limit)
        require(self._process.exitcode == 0, f"{self._name} did not exit cleanly: status {self._process.exitcode}")

    def kill(self) -> None:
        self._process.kill()
        self._process.join()


def _serve(pipe: Connection, job: str, allocator: Allocator) -> None:
    faulthandler.enable()
    try:
        if allocator == "expandable":
            os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
        elif allocator == "tidegate":
            # It warns if it has to do without its adapter.
            warnings.filterwarnings("error", "tidegate")
            importlib.import_module("tidegate").install()
        module, function = job.rsplit(".", 1)
        generator = getattr(importlib.import_module(module), function)
        for value in generator(*pipe.recv()):
            pipe.send((value, None))
            pipe.recv()
    except EOFError:
        return
    except Exception:
        pipe.send((None, traceback.format_exc()))


class Card:
    """Lets cases share the GPU, except while one measures time."""

    def __init__(self) -> None:
        self._users = 0
        self._changed = threading.Condition()

    def join(self, *, alone: bool = False) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not alone or self._users == 0)
            self._users += 1

    def leave(self) -> None:
        with self._changed:
            self._users -= 1
            self._changed.notify_all()


class Trial:
    """One run of a case: its children and its report. All are made before any is entered."""

    def __init__(self, card: Card, time_limit: float) -> None:
        self.notes: list[str] = []
        self._card, self._time_limit = card, time_limit
        self._children: list[Child] = []
        card.join()

    def start(self, job: str, allocator: Allocator) -> Child:
        self._children.append(Child(job, allocator, self._time_limit))
        return self._children[-1]

    def note(self, text: str) -> None:
        self.notes.append(text)

    def have_card_alone(self) -> None:
        """Blocks until every other case has ended or is waiting here too."""
        self._card.leave()
        self._card.join(alone=True)

    def __enter__(self) -> "Trial":
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        try:
            if error is None:
                for child in self._children:
                    child.dismiss()
                for child in self._children:
                    child.require_clean_exit()
        finally:
            for child in self._children:
                child.kill()
            self._card.leave()


def together(children: list[Child], *arguments: Any) -> list[Any]:
    """Steps the children side by side."""
    for child in children:
        child.resume(*arguments)
    return [child.result() for child in children]
