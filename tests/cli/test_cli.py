import json
import os
import re
import shlex
import shutil

import pytest
import torch
import yaml
from scenes import REPO, TINY, arguments, scenes, shell, write

from segtrain.config import options
from segtrain.config.scopes import SCOPES


@pytest.mark.parametrize(
    "path", ["/data/café/my set (1),b/2024_01", "2024_01", "a=b&c#d", "~/it's", "true", "[x]", "C:\\data\\"]
)
def test_paths_arrive_as_typed(command_line, capsys, path):
    command_line("train", f"data.root={path}", "augment=top_down", "--cfg", "job")
    settings = yaml.safe_load(capsys.readouterr().out)
    assert (settings["data"]["root"], settings["augment"]["vflip"]) == (path, 0.5)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train train.bach_size=3", "Did you mean train.batch_size?"),
        ("train +data.bach=3", "no setting called data.bach"),
        ("train epochs=3", "train.epochs"),
        ("train train.batch_size=many", "a whole number from 1"),
        ("train augment.hflip=2", "from 0 to 1"),
        ("train run.dir=", "run.dir='' is not valid"),
        ("train seed=1,2", "--multirun"),
        ("train model=yolo", "maskrcnn_resnet50_fpn_v2"),
        ("train my/folder", "key=value"),
        ("train data.root=nowhere", "nowhere is not a folder"),
        ("train data.root=. run.dir=inside", "never written to"),
        ("train resume=.", "holds no run"),
        ("evaluate", "checkpoint="),
        ("predict checkpoint=x", "input="),
        ("export checkpoint=x predict.flip=true", "export does not use predict.flip"),
        ("predict checkpoint=x input=y data.image_size=512", "resizes pictures as it was trained to"),
        ("predict checkpoint=x input=y augment=top_down", "predict does not use augment=top_down"),
        ("evaluate checkpoint=x train.lr=0.1", "It is a setting of train"),
        ("evaluate predictions=x predict.flip=true", "evaluate with predictions= does not use predict.flip"),
        ("train checkpoint=x", "train does not use checkpoint"),
        ("download seed=1", "download does not use seed"),
        ("fit", "segtrain train"),
        pytest.param(
            "train device=cuda",
            "no GPU is usable: ",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="has a GPU"),
        ),
    ],
)
def test_a_mistake_prints_one_message_and_leaves_nothing(command_line, monkeypatch, capsys, tmp_path, words, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as stopped:
        command_line(*words.split())
    error = capsys.readouterr().err
    assert stopped.value.code == 1
    assert error.startswith("Error: ")
    assert message in error
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_check_sweeps_takes_a_config_dir_and_keeps_names_as_text(command_line, monkeypatch, tmp_path):
    made = scenes()
    made[0].name = "<i>shot"
    root = write(tmp_path / "data", made, values=lambda scene: scene.classes)
    (tmp_path / "mine/augment").mkdir(parents=True)
    (tmp_path / "mine/augment/mine.yaml").write_text("crop: 32")
    monkeypatch.chdir(tmp_path)
    words = [
        f"data.root={root}",
        "data.classes=[a b,é,<u>]",
        "data.val_fraction=0.05,0.8",
        "run.dir=out",
        "augment=mine",
    ]
    command_line("check", "-m", *words, "--config-dir", "mine")
    facts = [json.loads((tmp_path / f"out/{n}/dataset.json").read_text()) for n in (0, 1)]
    assert set(facts[0]["splits"]["val"]) < set(facts[1]["splits"]["val"])
    assert (facts[0]["class_names"], facts[0]["plan"]["augment.crop"]["value"]) == (["a b", "é", "<u>"], "32")
    page = (tmp_path / "out/0/report.html").read_text(encoding="utf-8")
    assert "&lt;i&gt;shot" in page
    assert not re.search(r'<i>|<u>|(src|href)="(?!data:)', page)


def test_a_runs_config_repeats_it(command_line, capsys, learned):
    command_line("train", "--config-path", learned, "--config-name", "config", "--cfg", "job")
    repeated = options.configure(options.flatten(yaml.safe_load(capsys.readouterr().out)))
    assert repeated.flat() == torch.load(learned / "checkpoints/best.pt")["config"] | {"run.dir": None}


def test_every_setting_has_one_value_and_one_type():
    assert options.defaults().keys() == options.TYPES.keys()


@pytest.mark.parametrize(
    ("command", "own", "foreign"),
    [
        ("train", "train.max_minutes", "checkpoint"),
        ("evaluate", "data.split", "train.lr"),
        ("check", "data.masks", "resume"),
        ("predict", "predict.overlays", "data.root"),
        ("export", "predict.score_threshold", "predict.flip"),
        ("download", "model.weights", "run.dir"),
    ],
)
def test_help_shows_a_commands_own_settings_and_an_example(command_line, capsys, command, own, foreign):
    command_line(command, "--help")
    text = capsys.readouterr().out
    listed = set(re.findall(r"^  ([\w.]+)=", text, re.M))
    assert listed == SCOPES[command]
    assert own in listed
    assert foreign not in listed
    example = re.search(r"^Example: segtrain (.*)", text, re.M)[1].split()
    assert example[0] == command
    assert {word.partition("=")[0] for word in example[1:]} <= listed | {"augment"}
    command_line(*example, "--cfg", "job")
    assert options.flatten(yaml.safe_load(capsys.readouterr().out)) != options.defaults()


@pytest.mark.parametrize("words", [["--version"], ["predict", "--version"]])
def test_the_version_is_the_projects(command_line, capsys, words):
    command_line(*words)
    version = re.search(r'^version = "(.*)"', (REPO / "pyproject.toml").read_text(), re.M)[1]
    assert capsys.readouterr().out == f"segtrain {version}\n"


@pytest.mark.parametrize("flags", [[], ["--cfg", "job"]], ids=["train", "cfg"])
def test_a_console_that_lacks_a_class_names_letters_gets_escapes(labelled, tmp_path, flags):
    settings = TINY | {"data.root": labelled, "run.dir": tmp_path, "data.classes": "[細胞,核,c]", "train.max_steps": 1}
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = shell("train.py", *arguments(settings), *flags, env=environment, encoding="cp1252")
    assert (done.returncode, done.stderr) == (0, "")
    assert r"\u7d30\u80de" in done.stdout
    if not flags:
        assert all("細胞" in (tmp_path / name).read_text(encoding="utf-8") for name in ("train.log", "report.html"))


def test_help_does_not_import_torch():
    done = shell("-X", "importtime", "train.py", "--help")
    assert "max_minutes" in done.stdout
    assert not re.search(r"\| +torch$", done.stderr, re.M)


def test_the_dockerfiles_install_and_entry_point_train_the_sample_elsewhere(tmp_path):
    """Replays what the image copies, builds a wheel of it, and runs that from another folder."""
    steps = re.sub(r"\\\n", "", (REPO / "Dockerfile").read_text())
    for line in re.findall(r"^COPY (.*)", steps, re.M):
        *sources, target = shlex.split(line)
        (tmp_path / "build" / target).mkdir(parents=True, exist_ok=True)
        for source in map(REPO.joinpath, sources):
            shutil.copytree(
                source, tmp_path / "build" / target, dirs_exist_ok=True
            ) if source.is_dir() else shutil.copy(source, tmp_path / "build" / target)
    install = shlex.split(re.findall(r"^RUN (pip install --no-deps [^&\n]*)", steps, re.M)[0])
    done = shell("-m", *install, "--target", tmp_path / "site", cwd=tmp_path / "build")
    assert done.returncode == 0, done.stderr
    shutil.rmtree(tmp_path / "build")

    program, *words = json.loads(re.search(r"^ENTRYPOINT (.*)", steps, re.M)[1]) + json.loads(
        re.search(r"^CMD (.*)", steps, re.M)[1]
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    done = shell(
        tmp_path / "site/bin" / program,
        *words,
        *arguments(TINY | {"train.max_steps": 1}),
        cwd=tmp_path,
        env=environment,
    )
    assert done.returncode == 0, done.stderr
    assert str(tmp_path / "site/segtrain/data/sample") in done.stdout
    assert len(list(tmp_path.glob("runs/*/report.html"))) == 1
