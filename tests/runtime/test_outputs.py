"""No command replaces a file that it reads or that is the user's, and old results never mix with new ones."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from scenes import TINY, arguments, contents

from segtrain.runtime.files import replacing


@pytest.fixture
def refused(command_line, capsys, tmp_path, monkeypatch):
    """Runs a command in `tmp_path`, which must fail and change no file there. Gives its message."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        before = contents(tmp_path)
        with pytest.raises(SystemExit, match=r"^1$"):
            command_line(*words)
        assert contents(tmp_path) == before
        return capsys.readouterr().err

    return run


@pytest.fixture
def predicting(learned, curved):
    return "predict", f"checkpoint={learned}", f"input={curved}/val/images/shot[12].png", "device=cpu"


def test_export_keeps_the_checkpoint_that_it_reads(learned, tmp_path, refused):
    (tmp_path / "m").mkdir()
    shutil.copy(learned / "checkpoints/best.pt", tmp_path / "m/model.pt")
    assert "model.pt, and would replace it" in refused("export", "checkpoint=m/model.pt", "run.dir=m")


def test_evaluate_keeps_the_files_that_it_scores_even_if_it_wrote_them(learned, command_line, refused):
    command_line("evaluate", f"checkpoint={learned}", "run.dir=e", "device=cpu")
    for results, truth, read in ((learned, "e", "ground_truth.json"), ("e", learned, "predictions.json")):
        files = f"predictions={results}/predictions.json", f"data.annotations={truth}/ground_truth.json"
        assert f"{read}, and would replace it" in refused("evaluate", *files, "run.dir=e")


def test_predict_keeps_the_overlays_that_it_reads(learned, predicting, command_line, refused):
    command_line(*predicting, "run.dir=p")
    for pictures in ("p/overlays", "p/overlays/shot1.jpg", "p/overlays/*.jpg"):
        assert "and would replace it" in refused("predict", f"checkpoint={learned}", f"input={pictures}", "run.dir=p")
    assert "never written to" in refused("predict", f"checkpoint={learned}", "input=p", "run.dir=p/more")


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("check", "report.html"),
        ("evaluate", "metrics.json"),
        ("export", "model.pt"),
        ("predict", "objects.csv"),
        ("predict", "overlays/holiday.jpg"),
        ("train", "metrics.json"),
        ("train", "config.yaml"),
    ],
)
def test_a_file_of_the_users_is_never_replaced(learned, labelled, predicting, tmp_path, refused, command, name):
    words = {
        "check": ["check", f"data.root={labelled}"],
        "evaluate": ["evaluate", f"checkpoint={learned}"],
        "export": ["export", f"checkpoint={learned}"],
        "predict": predicting,
        "train": ["train", f"data.root={labelled}", "resume=auto", *arguments(TINY)],
    }
    (tmp_path / "out" / name).parent.mkdir(parents=True)
    (tmp_path / "out" / name).write_text("mine")
    assert name in refused(*words[command], "run.dir=out")


def test_a_result_that_the_user_has_changed_is_theirs(predicting, tmp_path, command_line, refused):
    command_line(*predicting, "run.dir=out")
    with (tmp_path / "out/objects.csv").open("a") as table:
        table.write("checked by me\n")
    assert "holds objects.csv" in refused(*predicting, "run.dir=out")


def test_new_results_take_the_place_of_all_old_ones(learned, curved, predicting, tmp_path, command_line):
    (tmp_path / "notes.txt").write_text("mine")
    command_line(*predicting, f"run.dir={tmp_path}")
    command_line("predict", f"checkpoint={learned}", f"input={curved}/val/images/shot3.png", f"run.dir={tmp_path}")
    assert [path.name for path in (tmp_path / "overlays").iterdir()] == ["shot3.jpg"]
    assert {entry["file_name"] for entry in json.loads((tmp_path / "predictions.json").read_text())} == {"shot3.png"}
    command_line(*predicting, f"run.dir={tmp_path}", "predict.overlays=false")
    assert not (tmp_path / "overlays").exists()
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_predicted_data_set_is_kept_for_its_labels_to_be_corrected(predicting, command_line, refused):
    command_line(*predicting, "run.dir=out", "predict.masks=true")
    assert "holds an earlier data set" in refused(*predicting, "run.dir=out")


def test_threads_may_write_files_whose_long_names_start_alike(tmp_path):
    both_open = threading.Barrier(2)

    def write(text):
        with replacing(tmp_path / f"{'slide' * 20}{text}") as file:
            both_open.wait()
            file.write(text.encode())

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write, "12"))
    assert {path.name[-1]: path.read_text() for path in tmp_path.iterdir()} == {"1": "1", "2": "2"}
