"""All that should run on a new machine, in under 8 minutes: the device's tests, the timings, a profile and a real run.

python benchmarks/server.py --fetch 3.12     # where there is a network, for the Python version of the machine
python benchmarks/server.py [DATA_DIR]       # on the machine, from a bare checkout, with no network and no pip

The machine needs torch, torchvision and the `USUAL` packages. The first command puts the rest into .wheels/.
"""

import argparse
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

from measuring import REPO, row

USUAL = "torch torchvision numpy scipy PIL matplotlib skimage tifffile yaml jinja2 tqdm filelock tensorboard pytest"
CARRIED = {  # by module
    "hydra": "hydra-core",
    "omegaconf": "omegaconf",
    "pycocotools": "pycocotools",
    "hotcoco": "hotcoco",
    "roifile": "roifile",
    "pydantic": "pydantic",
}
UNBUILT = "antlr4-python3-runtime==4.9.3"  # which Hydra needs, and which has no wheel
PLATFORMS = "manylinux_2_28", "manylinux_2_17", "manylinux2014"
TESTS_SECONDS, TRAINING_SECONDS, ALL_SECONDS = 200, 130, 465  # at most; the timings get what is left
TRAINING_MINUTES = 1


def fetch(wheels: Path, python: str, processor: str) -> None:
    pip = [sys.executable, "-m", "pip"]
    download = [*pip, "download", "-q", "-d", str(wheels), "-c", str(REPO / "requirements-docker.txt")]
    download += ["--only-binary=:all:", "--python-version", python]
    download += [f"--platform={platform}_{processor}" for platform in PLATFORMS]
    subprocess.run([*download, "--no-deps", *CARRIED.values()], check=True)
    subprocess.run([*download, "pydantic"], check=True)  # Only this one's own needs are not usual.
    subprocess.run([*pip, "wheel", "-q", "--no-deps", "-w", str(wheels), UNBUILT], check=True)
    print(f"{sum(wheel.stat().st_size for wheel in wheels.glob('*.whl')) / 1e6:.1f} MB in {wheels}")


def unpack(wheels: Path, site: Path) -> None:
    """Nothing is installed. A machine that has every package needs no wheels."""
    if any(importlib.util.find_spec(module) is None for module in CARRIED):
        for wheel in wheels.glob("*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)
    sys.path.insert(0, str(site))
    importlib.invalidate_caches()
    if missing := [module for module in (*USUAL.split(), *CARRIED) if importlib.util.find_spec(module) is None]:
        raise SystemExit(f"These modules are missing: {', '.join(missing)}.\n\n{__doc__}")


def passes(name: str, words: list[str], seconds: float, out: Path, environment: dict[str, str]) -> bool:
    """Runs one part and shows its log. The others go on if it fails."""
    began, log = time.perf_counter(), out / f"{name}.log"
    with log.open("wb") as file:
        try:
            command = [sys.executable, *words]
            done = subprocess.run(command, cwd=REPO, env=environment, stdout=file, stderr=file, timeout=seconds)
            verdict = "failed" if done.returncode else "passed"
        except subprocess.TimeoutExpired:
            verdict = "ran out of time"
    print(log.read_text(encoding="utf-8", errors="replace"))
    row(name, verdict, f"{time.perf_counter() - began:.0f} s")
    return verdict == "passed"


def run_all(wheels: Path, out: Path, data: str | None, scratch: Path) -> bool:
    unpack(wheels, scratch / "site")
    sys.path.insert(0, str(REPO))
    from segtrain.errors import SegtrainError
    from segtrain.runtime.devices import choose_device

    try:
        on_gpu = choose_device("auto", insist=True).type == "cuda"
    except SegtrainError as error:
        raise SystemExit(str(error).replace("device=cpu", 'CUDA_VISIBLE_DEVICES=""')) from None
    paths = [str(REPO), str(scratch / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}

    # Only these files are collected, since others need more packages. A CPU runs the same tests' CPU cases.
    files = [str(path) for path in sorted(REPO.glob("tests/**/test_*.py")) if b"mark.cuda" in path.read_bytes()]
    tests = ["-m", "pytest", "-q", "--tb=short", *(["-m", "cuda"] if on_gpu else ["-k", "cpu"]), *files]
    timings = ["benchmarks/engine.py", "--profile", str(out), "--only", "profile", "batches", "training"]
    timings += ["loading", "--data", os.path.abspath(data)] if data else []
    training = ["train.py", "model.weights=none", f"train.max_minutes={TRAINING_MINUTES}", f"run.dir={scratch / 'run'}"]
    out.mkdir(parents=True, exist_ok=True)
    deadline, failed = time.perf_counter() + ALL_SECONDS, []
    for name, words, seconds in (
        ("tests", tests, TESTS_SECONDS),
        ("training", training, TRAINING_SECONDS),
        ("timings", timings, ALL_SECONDS),
    ):
        if not passes(name, words, min(seconds, deadline - time.perf_counter()), out, environment):
            failed.append(name)
    if "training" not in failed:
        shutil.copy(scratch / "run/report.html", out)
    print(f"\nFailed: {', '.join(failed) or 'nothing'}. The logs, the profile and the run's report are in {out}")
    return not failed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="?", help="a data set, on which loading is timed too")
    parser.add_argument("--fetch", metavar="PYTHON_VERSION")
    parser.add_argument("--processor", default="x86_64", help="of the machine, for --fetch")
    parser.add_argument("--wheels", type=Path, default=REPO / ".wheels")
    parser.add_argument("--out", type=Path, default=REPO / "runs" / time.strftime("benchmark-%Y%m%d-%H%M%S"))
    arguments = parser.parse_args()
    if arguments.fetch:
        fetch(arguments.wheels, arguments.fetch, arguments.processor)
    else:
        with tempfile.TemporaryDirectory() as folder:
            sys.exit(not run_all(arguments.wheels, arguments.out.resolve(), arguments.data, Path(folder)))
