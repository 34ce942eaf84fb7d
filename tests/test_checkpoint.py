"""Checkpoints that are damaged, and runs that an earlier release wrote."""

import json
import shutil
import subprocess

import pytest
import torch
from scenes import REPO, TINY, arguments, curved_scenes, flip_a_bit, opened, resume, shell, write_classes

import segtrain

RELEASES = {"format 1": "77f1ab9", "format 2 before the outline head": "e01652d"}


def test_one_flipped_bit_is_noticed(learned, tmp_path):
    path = shutil.copy(learned / "checkpoints/best.pt", tmp_path / "copy.pt")
    flip_a_bit(path)
    assert "model" in torch.load(path, weights_only=True)  # torch itself notices nothing
    for use in (segtrain.load_model, segtrain.Predictor, segtrain.evaluate):
        with pytest.raises(segtrain.SegtrainError, match=r"copy\.pt: .*damaged"):
            use(path)


@pytest.fixture(params=RELEASES.values(), ids=RELEASES.keys())
def release(request, tmp_path):
    """A folder of earlier code."""
    archive = tmp_path / "release.tar"
    command = ["git", "archive", f"--output={archive}", request.param]
    if not shutil.which("git") or subprocess.run(command, cwd=REPO, capture_output=True).returncode:
        pytest.skip(f"commit {request.param} is not in this clone")
    shutil.unpack_archive(archive, tmp_path / "release")
    return tmp_path / "release"


def test_an_earlier_run_evaluates_to_its_figures_and_resumes_on_its_split(release, learned, tmp_path):
    root, run = write_classes(tmp_path / "data", curved_scenes(seed=3, count=10)), tmp_path / "run"
    saved = torch.load(learned / "checkpoints/best.pt", weights_only=True)
    torch.save(saved["model"], tmp_path / "first.pth")  # so that the figures are not all zero
    same_view = "data.image_size", "data.scale", "model.anchor_sizes", "model.anchor_ratios", "model.test_proposals"
    settings = TINY | {key: saved["config"][key] for key in same_view}
    settings |= {"data.root": root, "run.dir": run, "model.weights": tmp_path / "first.pth", "train.lr": 1e-5}
    done = shell("train.py", *arguments(settings | {"train.max_steps": 2, "train.average": 0.9}), cwd=release)
    assert done.returncode == 0, done.stderr
    assert "outline" not in torch.load(run / "checkpoints/last.pt", weights_only=True)  # the old code ran
    split, wrote = (json.loads((run / name).read_text()) for name in ("split.json", "metrics.json"))
    if torch.load(run / "checkpoints/best.pt", weights_only=True)["format_version"] == 1:
        assert split["val"] != opened(root).names()["val"]  # Today's rule would split otherwise.

    scoring = {"run.dir": tmp_path / "scores", "device": "cpu"}
    found = segtrain.evaluate(run, settings=scoring | {"predict.amp": False, "predict.min_objectness": 0})
    assert wrote["segm"]["AP"] > 0.3
    assert (found["segm"], found["bbox"]) == (wrote["segm"], wrote["bbox"])
    assert segtrain.evaluate(run, settings=scoring)["segm"]["AP"] == pytest.approx(wrote["segm"]["AP"], abs=0.03)

    assert resume(run).metrics == wrote
    assert resume(run, train__max_steps=4).metrics["train"]["steps"] == 4
    assert "Resuming from step 2" in (run / "train.log").read_text(encoding="utf-8")
    assert json.loads((run / "split.json").read_text()) == split
    scored = json.loads((run / "ground_truth.json").read_text())["images"]
    assert [image["file_name"] for image in scored] == split["val"]
