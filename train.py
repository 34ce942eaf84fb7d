"""Train Mask R-CNN: `python train.py data.root=DIR`. The same as `segtrain train`."""

from segtrain.cli.app import run

if __name__ == "__main__":
    run("train")
