import os
import subprocess
import sys

import pytest

from launcher.cluster.allocator import CPU_ALLOCATOR

_WHERE_BLOCKS_LIE = """
import ctypes
from launcher.cluster.allocator import handing_back_weights

def in_the_heap():
    block = ctypes.create_string_buffer(2**23)
    heap = next(line for line in open("/proc/self/maps") if "[heap]" in line)
    return abs(ctypes.addressof(block) - int(heap.split("-")[0], 16)) < 2**30

with handing_back_weights():
    print(in_the_heap())
print(in_the_heap())
"""


@pytest.mark.parametrize(
    ("tunables", "in_the_heap"),
    [
        (CPU_ALLOCATOR, ["False", "True"]),
        ({"GLIBC_TUNABLES": "glibc.malloc.mmap_threshold=131072"}, ["False", "False"]),
    ],
)
def test_a_layers_block_stays_out_of_the_heap_and_the_settings_come_back(tunables, in_the_heap):
    command = [sys.executable, "-c", _WHERE_BLOCKS_LIE]
    said = subprocess.check_output(command, env=os.environ | tunables, text=True)
    assert said.split() == in_the_heap
