"""What `--help` and `--version` print."""

import re
from typing import NamedTuple

from segtrain.config.scopes import SCOPES
from segtrain.runtime.files import bundled


class Command(NamedTuple):
    usage: str
    purpose: str
    example: str


COMMANDS = {
    "train": Command(
        "data.root=DIR | resume=RUN_DIR",
        "Train Mask R-CNN",
        "data.root=/data/cells train.max_minutes=30 augment=top_down",
    ),
    "evaluate": Command(
        "checkpoint=FILE [data.root=DIR]",
        "Score a model, or predictions=FILE against data.annotations=FILE",
        "checkpoint=runs/cells data.split=test",
    ),
    "check": Command("data.root=DIR", "Show how the data is read, and what is wrong with it", "data.root=/data/cells"),
    "predict": Command(
        "checkpoint=FILE input=FILE_OR_DIR",
        "Find the objects in pictures",
        "checkpoint=runs/cells input=/data/new predict.score_threshold=0.7",
    ),
    "export": Command(
        "checkpoint=FILE format=torchvision|onnx",
        "Write a model for use without segtrain",
        "checkpoint=runs/cells format=onnx run.dir=shipped",
    ),
    "review": Command(
        "checkpoint=RUN_DIR [input=UNLABELLED_DIR]",
        "Rank the labels that look wrong, and the pictures to label next",
        "checkpoint=runs/cells input=/data/new",
    ),
    "compare": Command(
        "runs=[RUN_DIR,RUN_DIR]", "Say whether runs really differ in their scores", "runs=[runs/short,runs/long]"
    ),
    "download": Command("", "Fill the weight cache, for servers without a network", "model.weights=coco"),
}


def overview() -> str:
    return "\n".join(f"  segtrain {name} {one.usage}\n      {one.purpose}." for name, one in COMMANDS.items())


def help_for(name: str) -> str:
    command = COMMANDS[name]
    presets = ""
    if "augment.hflip" in SCOPES[name]:
        presets = "Presets: augment=top_down, augment=none, model=maskrcnn_resnet50_fpn_v2.\n"
    return (
        f"Usage: segtrain {name} {command.usage} [key=value ...]\n{command.purpose}.\n\n"
        f"Example: segtrain {name} {command.example}\n\n"
        'Settings, with their defaults. "auto" is worked out from the data, the machine or the checkpoint.\n\n'
        f"{_settings(SCOPES[name])}\n\n{presets}"
        "Hydra's flags work too: --cfg job, --config-dir DIR and --multirun. --hydra-help lists them."
    )


def _settings(keys: frozenset[str]) -> str:
    """The lines of conf/segtrain.yaml for these keys, as they are typed."""
    lines, section = [], ""
    for line in (bundled("conf") / "segtrain.yaml").read_text(encoding="utf-8").splitlines():
        if found := re.fullmatch(r"( *)(\w+):([^#]*)(?:#(.*))?", line):
            indent, name, value, comment = found.groups("")
            if not indent:
                section = f"{name}."
            key = section + name if indent else name
            if key in keys:
                lines.append(f"  {f'{key}={value.strip()}':<33}{comment}".rstrip())
    return "\n".join(lines)
