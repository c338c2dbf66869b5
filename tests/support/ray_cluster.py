"""A real Ray cluster of two nodes that reaches nothing but loopback. Run as a program, it lasts until its input ends.

Left to its defaults, Ray would contact other addresses in four ways:

- It finds its own address by routing a socket towards a public DNS server, unless it is told that it is no cluster.
- It reports usage, and even reports that reporting is off.
- It asks three clouds' metadata services where it runs. That and the reports happen in the dashboard's process, which
  starts even without the dashboard, so here it is never started.
- It asks Google's metadata service about any TPU that it finds, so it is told that there is none.

It gets none of the user's `RAY_` variables, which could name a Redis server or an address to send events to.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from unittest import mock

QUIET = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",
    "RAY_AUTH_MODE": "disabled",
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}
PATIENT = {
    "RAY_agent_register_timeout_ms": "240000",
    "RAY_worker_register_timeout_seconds": "240",
    "RAY_health_check_failure_threshold": "60",
}
"""Ray's own limits are too short for a busy machine."""
ATTEMPTS = 3
"""On a very busy machine a node can still miss its fixed time to start."""
CPUS_OF_A_NODE = 2


@contextmanager
def ray_cluster():
    """Gives the variables with which a server joins it, and the process that all of its own descend from."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    for _ in range(ATTEMPTS):
        with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as folder:  # A socket's path must be short.
            env = QUIET | PATIENT | {"RAY_TMPDIR": folder}
            with subprocess.Popen([sys.executable, "-P", __file__], env=inherited | env, **pipes) as process:
                if address := next((line.strip() for line in process.stdout if line.startswith("127.0.0.1:")), None):
                    yield env | {"RAY_ADDRESS": address}, process.pid
                    return
    raise AssertionError("the cluster did not start")


def main():
    assert QUIET.items() <= os.environ.items()
    from ray._private import ray_constants
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    assert not ray_constants.ENABLE_RAY_CLUSTER, "this Ray would look for its address beyond loopback"
    cluster = Cluster(enable_token_auth=False)
    with mock.patch.object(Node, "start_api_server"):
        for _ in range(2):
            cluster.add_node(
                node_ip_address="127.0.0.1",
                num_cpus=CPUS_OF_A_NODE,
                num_gpus=0,
                resources={"TPU": 0},
                object_store_memory=80 << 20,
                include_dashboard=False,
                include_log_monitor=False,
                no_monitor=True,
            )
    print(cluster.address, flush=True)
    sys.stdin.read()
    cluster.shutdown()


if __name__ == "__main__":
    main()
