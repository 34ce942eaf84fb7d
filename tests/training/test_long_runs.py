"""Resuming, stopping, faults, and two ranks."""

import json
import multiprocessing
import os
import resource
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from scenes import REPO, TINY, arguments, call, resume, save, scenes, shell, train_tiny, write
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import segtrain
from segtrain import SegtrainError
from segtrain.checkpoint import Checkpoint
from segtrain.commands.evaluate import evaluate
from segtrain.model.fast import FastEngine
from segtrain.runtime.machine import usable_cores
from segtrain.training import preflight, trainer
from segtrain.training.run_folder import RunFolder

VARIED = {"train.max_steps": 7, "train.average": 0.9, "augment.scale_jitter": 0.3, "augment.colour": 0.2}


def last(run):
    return Checkpoint.load(run / "checkpoints/last.pt")


def at_forward(monkeypatch, change):
    """Call `change(n, batch, losses)` after the nth forward pass."""
    forward, calls = FastEngine.forward, []

    def changed(engine, batch):
        calls.append(losses := forward(engine, batch))
        change(len(calls), batch, losses)
        return losses

    monkeypatch.setattr(FastEngine, "forward", changed)


def test_a_stopped_run_resumes_to_the_same_bits(labelled, tmp_path, monkeypatch, command_line, capsys):
    wanted, run = last(train_tiny(labelled, tmp_path / "whole", **VARIED)), tmp_path / "stopped"
    with monkeypatch.context() as patched, pytest.raises(SystemExit, match="143"):
        at_forward(patched, lambda n, *_: n == 4 and signal.raise_signal(signal.SIGTERM))
        command_line("train", *arguments(TINY | VARIED), f"data.root={labelled}", f"run.dir={run}", "resume=auto")
    assert f"saved at step 4. To go on: segtrain train resume={run}" in capsys.readouterr().err
    assert last(run).step == 4

    with pytest.raises(SegtrainError, match="holds a run already"):
        train_tiny(labelled, run)
    with pytest.raises(SegtrainError, match=r"train\.batch_size=3 \(the run has 2\)"):
        resume(run, train__batch_size=3)
    with RunFolder(run).locked(), pytest.raises(SegtrainError, match="Another process"):
        resume(run)
    moved = shutil.copytree(labelled, tmp_path / "moved")
    save(moved / "masks/shot1.png", 0 * scenes()[0].ids)
    with pytest.raises(SegtrainError, match="are not those"):
        resume(run, data__root=moved)

    shutil.copy(labelled / "masks/shot1.png", moved / "masks")
    resume(run, data__root=moved, train__workers=2)
    for ours, theirs in ((last(run).model, wanted.model), (last(run).training["weights"], wanted.training["weights"])):
        assert all(torch.equal(ours[key], value) for key, value in theirs.items())
    assert [event.step for event in EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss/total")] == list(
        range(1, 8)
    )

    written = (run / "checkpoints/last.pt").stat().st_mtime_ns
    train_tiny(moved, run, **VARIED, resume="auto")
    assert (run / "checkpoints/last.pt").stat().st_mtime_ns == written
    assert "nothing to do" in (run / "train.log").read_text(encoding="utf-8")
    resume(run, train__max_steps=16, train__validations=2, train__val_time_share=1)
    assert json.loads((run / "metrics.json").read_text())["train"]["steps"] == 16
    assert [point["step"] for point in last(run).progress.scores] == [7, 8, 16]


def test_old_results_never_lie_beside_a_newer_best_model(labelled, tmp_path, monkeypatch):
    def interrupt(*_):
        if Checkpoint.load(tmp_path / "checkpoints/best.pt").step > 4:
            raise KeyboardInterrupt

    train_tiny(labelled, tmp_path)
    assert (tmp_path / "metrics.json").exists()
    at_forward(monkeypatch, interrupt)
    with pytest.raises(KeyboardInterrupt):
        resume(tmp_path, train__max_steps=12, train__validations=6, train__val_time_share=1)
    assert not [path for name in ("metrics.json", "report.html") for path in tmp_path.glob(name)]


def test_an_interrupt_from_python_saves_and_says_how_to_go_on(labelled, tmp_path, monkeypatch, caplog):
    def interrupt(n, *_):
        if n == 3:
            raise KeyboardInterrupt

    at_forward(monkeypatch, interrupt)
    with pytest.raises(KeyboardInterrupt):
        train_tiny(labelled, tmp_path)
    assert last(tmp_path).step == 2
    assert eval(caplog.text.split("saved at step 2. To go on: ")[1], {"segtrain": segtrain}).dir == tmp_path
    assert last(tmp_path).step == 4


def test_a_killed_loader_worker_stops_the_run_with_a_save(labelled, tmp_path, monkeypatch):
    def kill_a_worker(n, *_):
        if n == 2:
            worker = multiprocessing.active_children()[0]
            worker.kill()
            worker.join()

    at_forward(monkeypatch, kill_a_worker)
    with pytest.raises(SegtrainError, match=r"loader worker was killed.*saved at step 2"):
        train_tiny(labelled, tmp_path, **{"train.workers": 2, "train.max_steps": 50})
    assert last(tmp_path).step == 2
    assert not multiprocessing.active_children()


def started(*words):
    """A run in a process group of its own, once it has made two steps."""
    process = subprocess.Popen(
        [sys.executable, *words],
        cwd=REPO,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    assert any("step 2 " in line for line in process.stdout)
    return process


def test_ctrl_c_saves_and_leaves_no_worker_with_few_open_files(labelled, tmp_path):
    settings = TINY | {"data.root": labelled, "run.dir": tmp_path, "train.max_steps": 9999, "train.workers": 16}
    limited = (
        "import resource, runpy; resource.setrlimit(resource.RLIMIT_NOFILE, (80, 80)); "
        "runpy.run_path('train.py', run_name='__main__')"
    )
    process = started("-c", limited, *arguments(settings))
    os.killpg(process.pid, signal.SIGINT)
    output = process.communicate(timeout=120)[0]
    assert process.returncode == 130
    assert f"saved at step {last(tmp_path).step}" in output
    assert "Traceback" not in output
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)


def test_a_full_disk_keeps_the_last_checkpoint(labelled, tmp_path):
    run, limits = train_tiny(labelled, tmp_path, **{"train.max_steps": 1}), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**24, limits[1]))
    try:
        with pytest.raises(SegtrainError, match=r"last\.pt: cannot be written.*intact"):
            resume(run, train__max_steps=5, train__save_every_seconds=0)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert last(run).step == 1
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["best.pt", "last.pt"]


@pytest.mark.parametrize("settings", [{"train.optimizer": "sgd"}, {"model.weights": "none"}], ids=str)
def test_a_bad_step_is_skipped_and_named_and_many_stop_the_run(labelled, tmp_path, monkeypatch, settings):
    names = []

    def spoil(n, batch, losses):
        if n == 1 or n > 3:
            names.extend(batch.names)
            losses["loss_mask"] = losses["loss_mask"] + torch.inf  # which leaves every gradient finite

    at_forward(monkeypatch, spoil)
    monkeypatch.setattr(trainer, "MOST_BAD_IN_A_ROW", 4)
    run = train_tiny(labelled, tmp_path, **settings | {"train.max_steps": 3})
    assert f"Step 1 was skipped: its loss is not finite. Images: {names[0]}, {names[1]}" in (
        run / "train.log"
    ).read_text(encoding="utf-8")
    with pytest.raises(SegtrainError, match=r"not been finite for 4 steps.*train\.lr"):
        resume(run, train__max_steps=50)
    assert (last(run).step, last(run).progress.skipped) == (3, 1)
    assert all(value.isfinite().all() for value in last(run).model.values())


def test_a_run_of_mostly_skipped_steps_fails_and_stays_failed(labelled, tmp_path, monkeypatch, command_line, capsys):
    def spoil(n, _batch, losses):
        if n < 4:
            losses["loss_mask"] = losses["loss_mask"] + torch.inf

    at_forward(monkeypatch, spoil)
    for _ in range(2):  # as a scheduler would try it again
        with pytest.raises(SystemExit, match=r"^1$"):
            command_line("train", *arguments(TINY), f"data.root={labelled}", f"run.dir={tmp_path}", "resume=auto")
        assert "3 of 4 steps were skipped" in capsys.readouterr().err
    assert not (tmp_path / "metrics.json").exists()


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError(), RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED")],
)
def test_memory_is_probed_and_running_out_later_saves(labelled, tmp_path, monkeypatch, error):
    def run_out(n, batch, _losses):
        if len(batch) > 2 or n == 7:  # two probes, then two steps of two passes
            raise error

    at_forward(monkeypatch, run_out)
    monkeypatch.setattr(preflight, "can_be_probed", lambda _device: True)
    with pytest.raises(SegtrainError, match=r"ran out of memory.*train\.accumulate.*saved at step 2"):
        train_tiny(labelled, tmp_path, **{"train.batch_size": 4})
    assert "each step takes 2 passes" in (tmp_path / "train.log").read_text(encoding="utf-8")
    assert last(tmp_path).progress.images == 8


@pytest.mark.parametrize(
    "files", [{"cpu.max": "50000 100000"}, {"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}]
)
def test_cores_follow_the_containers_limit(tmp_path, files, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _pid: range(64))
    (tmp_path / "cpu").mkdir()
    (tmp_path / "cpu.max").write_text("max 100000")
    assert usable_cores(tmp_path) == 64
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == 1


def on_two_ranks(fault, settings):
    return shell(
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--standalone",
        "--local-addr=127.0.0.1",
        REPO / "tests/training/rank.py",
        fault,
        *arguments(settings),
    )


@pytest.mark.parametrize(("engine", "val_images"), [("fast", 3), ("torchvision", 1)])
def test_two_ranks_keep_equal_weights_and_score_as_one(learned, tmp_path, engine, val_images):
    """Rank 1 trains on empty images only, and with one validation image has none to score."""
    made = scenes()
    for split, part in (("train", made[val_images:]), ("val", made[:val_images])):
        write(tmp_path / "data" / split, part, values=lambda scene: scene.classes)
    settings = TINY | {
        "data.root": tmp_path / "data",
        "run.dir": tmp_path / "run",
        "model.engine": engine,
        "data.classes": "[bolt,écrou,washer]",
    }
    settings |= {
        "model.weights": learned / "checkpoints/best.pt",
        "data.image_size": 96,
        "train.max_steps": None,
        "train.max_minutes": 0.06,
    }
    if engine == "fast":
        settings |= {"model.outline_head": True, "model.pixel_classes": "[bolt]"}
    done = on_two_ranks("empty", settings | {"train.save_every_seconds": 2})
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("equal weights") == 1
    assert "Warning" not in done.stderr
    call(evaluate, checkpoint=tmp_path / "run", run__dir=tmp_path / "alone", device="cpu")
    two, one = (json.loads((tmp_path / name / "metrics.json").read_text())["segm"] for name in ("run", "alone"))
    assert two == one


def test_a_fault_or_a_signal_on_one_rank_stops_both_and_one_rank_resumes(labelled, tmp_path):
    settings = TINY | {"data.root": labelled, "run.dir": tmp_path, "train.max_steps": 6, "resume": "auto"}
    for fault, message, step in (("file", "gone.png: cannot be read", 2), ("signal", "Stopped by a signal", 5)):
        done = on_two_ranks(fault, settings)
        assert done.returncode != 0
        assert message in done.stderr
        assert last(tmp_path).step == step
    resume(tmp_path)
    assert last(tmp_path).step == 6
