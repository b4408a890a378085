"""Drivers that say one thing and do another."""

import ctypes
import os
import subprocess

import pytest

from support import CARD, GIB, MIB, block, cuda, ends_while_stalled, made_on, torch


def test_only_the_drivers_refusal_refuses_where_it_understates_its_free_memory() -> None:
    cuda.stand_in_hide_free_memory(ctypes.c_long(CARD - GIB // 2))
    kept = [block(3 * GIB)]
    made_on(torch.cuda.Stream(), 3 * GIB)
    kept.append(block(4 * GIB))
    with pytest.raises(torch.OutOfMemoryError):
        block(GIB + 2 * MIB)
    assert cuda.stand_in_used(0) == torch.cuda.max_memory_reserved() == 7 * GIB, "a refused request maps nothing"


def test_pages_are_made_on_a_card_that_reports_rdma_and_refuses_it() -> None:
    os.environ["STAND_IN_NO_RDMA"] = "1"
    assert block(64 * MIB).numel() == cuda.stand_in_used(0)


@pytest.mark.parametrize("has_rdma", [True, False])
def test_info_says_that_such_a_card_lacks_rdma(has_rdma: bool) -> None:
    os.environ.update({} if has_rdma else {"STAND_IN_NO_RDMA": "1"})
    command = [os.environ["TIDEGATE_BIN"], "info", "--device=cuda:0"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "GPUDirect RDMA" in report
    assert ("a network card cannot reach its memory" in report) != has_rdma


def test_a_driver_with_no_event_behind_the_device_blocks_the_host_only_when_memory_is_short() -> None:
    os.environ["STAND_IN_BEFORE_12_5"] = "1"
    kept = []

    def leave_holes() -> None:
        for size in (100, 200, 300):
            hole = block(size * MIB)
            kept.append(block(30 * MIB))
            del hole

    assert ends_while_stalled(torch.cuda.Stream(), leave_holes)
    assert made_on(torch.cuda.Stream(), CARD - 100 * MIB).numel() == CARD - 100 * MIB
