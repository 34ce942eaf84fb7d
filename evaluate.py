"""Score a checkpoint or a results file: `python evaluate.py checkpoint=FILE`. The same as `segtrain evaluate`."""

from segtrain.cli.app import run

if __name__ == "__main__":
    run("evaluate")
