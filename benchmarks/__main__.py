"""`make bench`: run the benchmarks named, or all of them, each in a process of its own.

SIDMILL_DATA=FOLDER python -m benchmarks [NAME]...
"""

import subprocess
import sys

ARGUMENTS = {
    "quality": [],
    "stability": [],
    "verdict": [],
    "speed": [],
    "waiting": [],
    "convergence": [],
    "embedding": [],
    "shards": [],
    "log_files": [],
    "serve": [],
    "report": [],
    "faults": [],
    "promotion": [],
    "overhead": [],
    "distributed": [],
    "recommend": ["work/bench-recommend"],
    "recommender": ["work/bench-recommender"],
    "rankers": ["work/bench-rankers"],
    "search": ["work/bench-search"],
    "signals": [],
    "nights": ["work/bench-nights"],
    "recommender_speed": [],
    "index": [],
    "slots": ["work/bench-slots"],
    "masking": [],
    "trajectory": [],
    "dense_descriptors": [],
    "diffusion_planner": [],
    "body_vae": [],
}

if __name__ == "__main__":
    names = sys.argv[1:] or list(ARGUMENTS)
    if unknown := [name for name in names if name not in ARGUMENTS]:
        sys.exit(f'No benchmark is named "{unknown[0]}". There are: {", ".join(ARGUMENTS)}.')
    for name in names:
        print(f"\n## {name}", flush=True)
        if status := subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *ARGUMENTS[name]]).returncode:
            sys.exit(status)
