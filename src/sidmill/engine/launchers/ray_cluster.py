"""A connection to Ray. A local cluster listens on loopback alone, and asks nothing of the network."""

import logging
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from unittest.mock import patch

from sidmill.engine.launchers.processes import LOOPBACK
from sidmill.errors import InputError, SidmillError
from sidmill.params.run import RuntimeParams

_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TRAIN_V2_ENABLED": "1"}
_ON_LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: without it, Ray swaps 127.0.0.1 for a public address
    "GLOO_SOCKET_IFNAME": LOOPBACK,
    "NCCL_SOCKET_IFNAME": LOOPBACK,
}


@contextmanager
def cluster(runtime: RuntimeParams) -> Iterator[None]:
    """Be connected to Ray: the caller's connection if there is one, the given address, or a new local cluster."""
    if find_spec("ray") is None:
        raise InputError('runtime.launcher: Ray is not installed. Run `pip install "sidmill[ray]"`.')
    local = {**_ON_LOOPBACK, "PYTHONPATH": os.pathsep.join(sys.path)}  # local workers import what we can
    with patch.dict(os.environ, _QUIET if runtime.ray_address else _QUIET | local):
        import ray

        if ray.is_initialized():
            yield
            return
        try:
            if runtime.ray_address:
                _connect(runtime.ray_address)
            else:
                _start_local(runtime.workers)
            yield
        finally:
            ray.shutdown()


def _connect(address: str) -> None:
    import ray

    try:
        host, _, port = address.rpartition(":")
        if port.isdigit() and "://" not in host:  # Ray itself keeps trying for minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError) as error:
        raise SidmillError(f"runtime.ray_address: no Ray cluster at {address} ({error}).") from None


def _start_local(workers: int) -> None:
    import ray

    # Even with the dashboard and usage statistics off, Ray starts an API server whose one remaining job is to ask the
    # cloud providers' metadata addresses where it is running. There is no option for that, so it is not started.
    with (
        patch("ray._private.node.Node.start_api_server"),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
    ):
        ray.init(
            "local",
            num_cpus=workers,
            resources={"TPU": 0},  # looking for TPUs may also ask a metadata address
            object_store_memory=100 * 2**20,  # data and checkpoints go through the file system
            include_dashboard=False,
            logging_level=logging.ERROR,
            log_to_driver=False,
            _node_ip_address="127.0.0.1",
        )


def uses_gpus(runtime: RuntimeParams) -> bool:
    """Whether each worker gets a GPU of the connected cluster."""
    import ray

    resources = ray.cluster_resources()
    use_gpu = runtime.device == "cuda" or (runtime.device == "auto" and resources.get("GPU", 0) > 0)
    if not runtime.ray_address and use_gpu and resources.get("GPU", 0) < runtime.workers:
        raise InputError(f"runtime.workers: each needs its own GPU, and Ray finds {resources.get('GPU', 0):g}.")
    return use_gpu
