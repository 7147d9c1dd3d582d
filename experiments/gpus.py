"""The GPUs of commands that run at the same time. This module does not import TensorFlow."""

import os
import subprocess
from collections.abc import Sequence
from itertools import takewhile

_QUERY_COMMAND = ("nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader")


def list_gpus() -> list[str]:
    """Return each visible GPU as a value of `CUDA_VISIBLE_DEVICES`."""
    if (value := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        names = map(str.strip, value.split(","))
        # CUDA ignores an invalid entry, such as -1, and all that follow it.
        return list(takewhile(lambda n: n.isdecimal() or n.startswith(("GPU-", "MIG-")), names))
    try:
        return subprocess.check_output(_QUERY_COMMAND, text=True, stderr=subprocess.DEVNULL).split()
    except OSError, subprocess.CalledProcessError:
        return []


def assign_gpus(gpus: Sequence[str], used_gpus: Sequence[str], job_count: int) -> list[str]:
    """Return one command's share of `gpus`: the least used, and at least one.

    `used_gpus` lists a GPU once for each running command that has it.
    """
    return sorted(gpus, key=used_gpus.count)[: max(len(gpus) // job_count, 1)]
