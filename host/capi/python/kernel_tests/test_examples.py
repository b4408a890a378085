"""Each example checks its own results."""

import pytest

from kernel_support import ROOT, python


@pytest.mark.parametrize("name", ["saxpy", "fused_operator"])
def test_an_example_runs(name: str) -> None:
    outcome = python(ROOT / f"examples/python/{name}.py")
    assert outcome.returncode == 0, outcome.stderr


def test_a_real_model_gives_the_same_tokens() -> None:
    outcome = python(ROOT / "examples/python/transformers_attention.py", "--tokens=3")
    assert "The capital of France is Paris" in outcome.stdout, outcome.stderr
    assert outcome.returncode == 0, outcome.stderr
