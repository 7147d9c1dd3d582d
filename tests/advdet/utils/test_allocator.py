import platform
import subprocess
import sys

import pytest

# Prints the page faults of allocating and freeing 48 MB ten times, as an attack's steps do.
SCRIPT = """
import resource, sys
from advdet.utils.allocator import retain_freed_memory
if sys.argv[1] == "True":
    retain_freed_memory()
start_count = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
for _ in range(10):
    buffers = [b"x" * 2**20 for _ in range(48)]
    del buffers
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - start_count)
"""


def count_page_faults(is_retained):
    return int(subprocess.check_output([sys.executable, "-c", SCRIPT, str(is_retained)]))


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the settings are glibc's")
def test_freed_memory_is_reused_without_page_faults():
    assert count_page_faults(True) < count_page_faults(False) / 4
