"""Another user of the cluster. It takes GPUs as vLLM does, and prints which it was given.

    python other_job.py COUNT [COMMAND...]

It holds them until it is ended, or for as long as the command runs.
"""

import json
import os
import signal
import subprocess
import sys

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy


@ray.remote(num_gpus=1, num_cpus=0)
def which():
    here = ray.get_runtime_context().get_node_id()
    name = next(node["NodeName"] for node in ray.nodes() if node["NodeID"] == here)
    return f"{name}:{os.environ['CUDA_VISIBLE_DEVICES']}"


ray.init(os.environ["RAY_ADDRESS"], log_to_driver=False)
count, *command = sys.argv[1:]
group = ray.util.placement_group([{"GPU": 1}] * int(count), strategy="PACK")
places = (PlacementGroupSchedulingStrategy(group, index) for index in range(int(count)))
given = ray.get([which.options(scheduling_strategy=place).remote() for place in places])
print(json.dumps(sorted(given)), flush=True)
if command:
    subprocess.run(command, check=False)
else:
    signal.pause()
