"""Making command-line overrides mean what the user typed, before Hydra parses them."""

import re

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from segtrain.config import options
from segtrain.config.scopes import SCOPES
from segtrain.errors import SegtrainError
from segtrain.runtime.files import bundled

_OVERRIDE = re.compile(r"([+~]*)([\w.@/-]+)=(.*)", re.S)
_LISTS = "runs", "data.extra_roots", "predict.formats"  # One item needs no brackets.
_SET_BY_PRESETS = {"augment.hflip", "model.name"}
_FLAGS_WITH_A_VALUE = {
    "--config-dir",
    "-cd",
    "--config-path",
    "-cp",
    "--config-name",
    "-cn",
    "--cfg",
    "-c",
    "--package",
    "-p",
}


def prepared(arguments: list[str], command: str) -> tuple[list[str], list[str], set[str]]:
    """Hydra's own flags, the overrides with free text quoted, and the settings that those name."""
    sweep = bool({"--multirun", "-m"} & set(arguments))
    own_files = any(argument.startswith(("--config-", "-cd", "-cp", "-cn")) for argument in arguments)
    flags, overrides, keys = [], [], set()
    for before, argument in zip(["", *arguments], arguments):
        found = _OVERRIDE.fullmatch(argument)
        if argument.startswith("-") or before in _FLAGS_WITH_A_VALUE or (before in ("--info", "-i") and not found):
            flags.append(argument)
            continue
        if not found:
            raise SegtrainError(
                f"{argument!r} is not a setting. Write key=value, as in data.root=DIR, and quote paths with spaces."
            )
        prefix, key, value = found.groups()
        if (
            key in options.TYPES
            and value.startswith(("[", "{"))
            and not value.rstrip().endswith(("]", "}"))
            and (key in _LISTS or not options.is_text(key))
        ):
            raise SegtrainError(f"{argument} has no closing bracket. Leave out the spaces in it, or put it in quotes.")
        if key in options.TYPES:
            keys.add(key)
            argument = f"{'++' if own_files else ''}{key}={_quoted(key, value, sweep)}"  # Their file may lack the key.
        elif (bundled("conf") / key).is_dir() and not own_files:
            if not any(name.startswith(f"{key}.") for name in SCOPES[command] & _SET_BY_PRESETS):
                raise SegtrainError(f"{command} does not use {argument}. Leave it out.")
            presets = sorted(file.stem for file in (bundled("conf") / key).iterdir())
            if not set(value.split(",")) <= set(presets):
                raise SegtrainError(f"{argument} is not valid. It takes one of {', '.join(presets)}.")
        elif not (key.startswith("hydra") or (own_files and "." not in key and (prefix or key in options.SECTIONS))):
            options.require_known(key)
        _require_parsable(argument, sweep)
        overrides.append(argument)
    return flags, overrides, keys


def by_class(text: str) -> dict[str, float]:
    """From `{crack:0.3, paint run: 0.6}`."""
    pairs = [pair.rpartition(":") for pair in text.strip("{} ").split(",")]
    try:
        return {name.strip().strip("'\""): float(value) for name, _, value in pairs}
    except ValueError:
        raise SegtrainError(f"predict.score_threshold={text} cannot be read. Write {{crack:0.3,dent:0.6}}.") from None


def _quoted(key: str, value: str, sweep: bool) -> str:
    """Hydra's grammar refuses many paths, and reads `2024_01` as a number."""
    if key == "predict.score_threshold" and value.startswith("{"):
        return _in_quotes(value)  # The grammar has no way to quote a key. `by_class` reads it.
    if key in _LISTS and not value.startswith("[") and value != "null" and not sweep:
        value = f"[{value}]"
    if key in ("data.classes", "data.only_classes", *_LISTS) and value.startswith(("[", "{")):
        name = re.compile(r"""[^\s\[\]{},:'"](?:[^\[\]{},:'"]*[^\s\[\]{},:'"])?(?=\s*[,\]}])""")
        return value if "'" in value or '"' in value else name.sub(lambda found: _in_quotes(found[0]), value)
    if not options.is_text(key) or value == "null" or re.fullmatch(r"'.*'|\".*\"", value):
        return value
    return ",".join(map(_in_quotes, value.split(",") if sweep else [value]))


def _in_quotes(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _require_parsable(argument: str, sweep: bool) -> None:
    try:
        (parsed,) = OverridesParser.create().parse_overrides([argument])
    except HydraException:
        raise SegtrainError(f"{argument} cannot be read. Give a number, a word or a [list].") from None
    if parsed.is_sweep_override() and not sweep:
        raise SegtrainError(
            f"{argument} gives several values. Put a list in [brackets], or add --multirun to run each."
        )
