"""Check a GPU against the CPU, time the quantizer on it, and write one JSON file.

    python -m benchmarks.gpu [NAME]... [--device cuda|mps|cpu] [--small] [--minutes 10] [--out gpu.json]

It runs from a plain copy of the source, with no network, data or pipeline packages. It needs sidmill's dependencies,
matplotlib and scikit-image, and 5.2 GB in the temporary folder. Each check has a process of its own, since one error
on CUDA fails all later work in that process. The file is written anew after each.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parents[2]
RECIPES = ("body_vae", "dense_descriptors", "diffusion_planner", "trajectory")
NAMES = ("machine", "fit", "resume", "recommender", "mask", *RECIPES, "million", "ten_million")
LONGEST_SHARE = 0.4  # of the time allowed, so that a check that hangs leaves some for the others
LOG_LINES = 40


def run(name, device, small, seconds):
    """What one check found, and the end of what it printed, which includes torch's warnings."""
    paths = [str(ROOT / "src"), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    with TemporaryDirectory(prefix="sidmill-") as scratch, (log := Path(scratch, "log")).open("w") as output:
        variables = {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1", "SIDMILL_CACHE": f"{scratch}/cache"}
        line = [sys.executable, "-m", "benchmarks.gpu.checks", name, device, "small" if small else "full"]
        start = time.monotonic()
        process = subprocess.Popen(
            line, cwd=scratch, env=os.environ | variables, stdout=output, stderr=output, start_new_session=True
        )
        try:
            found = {"faults": [f"Its process ended with status {process.wait(seconds)}."]}
        except subprocess.TimeoutExpired:
            found = {"faults": [f"It was stopped after {seconds:.0f} seconds. Allow more with --minutes."]}
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if not process.returncode:
            found = json.loads(Path(scratch, "found.json").read_text())
        lines = log.read_text(errors="replace").splitlines()[-LOG_LINES:]
    return found | {"seconds": round(time.monotonic() - start, 1), "log": lines}


def first_gpu():
    import torch

    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else None


def main():
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {', '.join(NAMES)}")
    parser.add_argument("--device", choices=["cuda", "mps", "cpu"], help="default: the GPU")
    parser.add_argument("--small", action="store_true", help="tiny sizes, whose times mean nothing")
    parser.add_argument("--minutes", type=float, default=10, help="for all the checks together")
    parser.add_argument("--out", type=Path, default=Path("gpu.json"))
    given = parser.parse_args()
    if unknown := [name for name in given.names if name not in NAMES]:
        sys.exit(f'No check is named "{unknown[0]}". There are: {", ".join(NAMES)}.')
    if not given.out.parent.is_dir() or given.out.is_dir():
        sys.exit(f"--out {given.out}: give a file in a folder that exists.")
    allowed = 60 * given.minutes
    end, checks = time.monotonic() + allowed, {}
    if not (device := given.device or first_gpu()):
        sys.exit("torch finds no GPU. To try the checks without one, give --device cpu --small.")
    for name in given.names or NAMES:
        seconds = max(min(end - time.monotonic(), LONGEST_SHARE * allowed), 0)
        checks[name] = found = run(name, device, given.small, seconds)
        given.out.write_text(json.dumps({"device": device, "small": given.small, "checks": checks}, indent=2) + "\n")
        print(f"{name}, {found['seconds']} s: {' '.join(found['faults']) or 'passed'}", flush=True)
    failed = [name for name, found in checks.items() if found["faults"]]
    print(f"{len(checks) - len(failed)} of {len(checks)} passed on {device}. The figures are in {given.out}.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
