"""How many threads to use, and how they wait. Torch and numpy read both from the environment, once, as they load."""

import math
import os
import sys
from contextlib import suppress
from pathlib import Path

# By default an idle thread spins for milliseconds, which on a busy machine keeps the core from the one it waits for.
SLEEP_WHEN_IDLE = {
    "OMP_WAIT_POLICY": "PASSIVE",
    "GOMP_SPINCOUNT": "1000",  # on Linux, first spin for about as long as waking up would take
    "OPENBLAS_THREAD_TIMEOUT": "16",  # likewise, as a power of two of cycles
}


def share_the_machine() -> None:
    """Let idle threads sleep, and start no more than a CPU quota can run. What the user has set stays."""
    if "OMP_WAIT_POLICY" not in os.environ:
        for name, value in SLEEP_WHEN_IDLE.items():
            os.environ.setdefault(name, value)
    if "OMP_NUM_THREADS" not in os.environ and (quota := cpu_quota()) < _allowed_cores():
        os.environ["OMP_NUM_THREADS"] = str(threads := math.ceil(quota))
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(min(torch.get_num_threads(), threads))


def divide_threads(processes: int) -> None:
    """Give each of so many processes its share of the threads that one would have."""
    given = os.environ.get("OMP_NUM_THREADS", "")
    os.environ["OMP_NUM_THREADS"] = str(max((int(given) if given.isdecimal() else _allowed_cores()) // processes, 1))


def cpu_quota(root: Path = Path("/")) -> float:
    """The cores' worth of time that this process's cgroup and those above it allow, in either version of cgroups."""
    quotas = [math.inf]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            group = Path(name.lstrip("/"))
            for folder in (root / "sys/fs/cgroup" / controllers / each for each in (group, *group.parents)):
                with suppress(OSError, ValueError):  # a container sees only its own folder, and "max" is no limit
                    time, period = map(int, " ".join((folder / file).read_text() for file in files).split())
                    quotas.append(time / period if time > 0 else math.inf)
    return min(quotas)


def _allowed_cores() -> int:
    """Those of the affinity mask, to which torch and numpy keep by themselves."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
