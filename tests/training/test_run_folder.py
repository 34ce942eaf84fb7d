"""Resuming from a folder that has lost a file, or holds a damaged one."""

import json
import shutil

import pytest
from scenes import flip_a_bit, resume, train_tiny

from segtrain import SegtrainError
from segtrain.checkpoint import Checkpoint


@pytest.fixture(scope="module")
def finished(labelled, tmp_path_factory):
    folder = train_tiny(labelled, tmp_path_factory.mktemp("finished"), **{"train.max_steps": 2})
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def test_without_last_pt_it_goes_on_from_best_pt_and_says_so(run, caplog):
    (run / "checkpoints/last.pt").unlink()
    assert resume(run, train__max_steps=3).metrics["train"]["steps"] == 3
    assert "last.pt is missing, so the run goes on from best.pt" in caplog.text
    assert "Resuming from step 2" in caplog.text


def test_without_any_checkpoint_it_starts_again_and_says_so(run, caplog):
    shutil.rmtree(run / "checkpoints")
    assert Checkpoint.load(resume(run).checkpoint).step == 2
    assert "starts again from its first step" in caplog.text


@pytest.mark.parametrize("steps", [2, 3], ids=["finished", "unfinished"])
def test_a_damaged_best_pt_is_set_aside_and_written_anew(run, caplog, steps):
    flip_a_bit(run / "checkpoints/best.pt")
    resumed = resume(run, train__max_steps=steps)
    assert "best.pt cannot be read" in caplog.text
    assert (run / "checkpoints/best.damaged").exists()
    assert Checkpoint.load(resumed.checkpoint).step == steps
    assert f"best.pt, from step {steps}" in json.loads((run / "metrics.json").read_text())["scored"]


def test_a_damaged_last_pt_is_named_with_the_remedy(run):
    flip_a_bit(run / "checkpoints/last.pt")
    with pytest.raises(SegtrainError, match=r"last\.pt: .*damaged.*move it away, to go on from best\.pt"):
        resume(run)


def test_an_empty_config_is_named_and_the_remedy_works(run):
    whole = (run / "config.yaml").read_text(encoding="utf-8")
    for text in ("", whole[: whole.index("\ntrain:")], "[1, 2]"):
        (run / "config.yaml").write_text(text, encoding="utf-8")
        with pytest.raises(SegtrainError, match=r"config\.yaml: does not hold a run's settings\. Move it away"):
            resume(run)
    (run / "config.yaml").unlink()
    resume(run, train__max_steps=3)
    assert (run / "config.yaml").read_text(encoding="utf-8") == whole.replace("max_steps: 2", "max_steps: 3")
