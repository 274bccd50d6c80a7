"""The example that trains, against the same model and optimiser in PyTorch."""

import numpy as np
import pytest
from gpt_step import EXAMPLE, our_step, torch_step
from support.tools import ROOT

pytestmark = pytest.mark.long

TEXT = np.fromfile(ROOT / "docs/language.md", np.uint8)


def test_the_loss_follows_pytorchs_for_50_steps():
    state = EXAMPLE["initial_state"]("cpu")
    steps = torch_step(state), our_step(state)
    theirs, ours = ([step(*EXAMPLE["batch"](TEXT, n)) for n in range(50)] for step in steps)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-3)
    assert ours[-1] < ours[0] - 2


def test_training_goes_on_from_a_checkpoint_as_if_it_had_not_stopped(tmp_path, capsys):
    for name, steps in (("whole", 4), ("parts", 2), ("parts", 4)):
        EXAMPLE["train"](TEXT, steps, tmp_path / f"{name}.npz", "cpu")
    assert "4/4" in capsys.readouterr().err
    with np.load(tmp_path / "whole.npz") as whole, np.load(tmp_path / "parts.npz") as parts:
        assert whole["done"] == 4
        for name in whole:
            np.testing.assert_array_equal(parts[name], whole[name])
