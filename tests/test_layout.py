"""The rules of the source tree, which docs/architecture.md gives."""

import ast

from scenes import REPO

# From the top. A part may import itself and those below it. Only those of the last layer may import each other.
LAYERS = [
    {"__init__", "__main__"},
    {"cli"},
    {"api"},
    {"commands"},
    {"training"},
    {"report"},
    {"evaluation"},
    {"prediction"},
    {"checkpoint"},
    {"data", "model"},
    {"pictures"},
    {"batch", "rle", "config", "structures", "runtime", "errors"},
]
DEPTHS = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}


def imports():
    """Each source file under segtrain/, with the full name of each thing that it imports."""
    for path in sorted((REPO / "segtrain").rglob("*.py")):
        file = path.relative_to(REPO / "segtrain")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((file, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{file} has a relative import"
                yield from ((file, f"{node.module}.{alias.name}") for alias in node.names)


def test_imports_point_only_downward():
    own = [(file, name) for file, name in imports() if name.startswith("segtrain.")]
    assert own
    for file, name in own:
        user, used = file.parts[0].removesuffix(".py"), name.split(".")[1]
        assert user == used or DEPTHS[used] > DEPTHS[user] or used in LAYERS[-1], f"{file} imports {name}"


def test_the_product_holds_no_mocks():
    assert not [(file, name) for file, name in imports() if name.split(".")[0] in ("unittest", "mock")]


def test_only_the_command_line_knows_hydra():
    assert {file.parts[0] for file, name in imports() if name.split(".")[0] in ("hydra", "omegaconf")} == {"cli"}
