import os
import subprocess
import sys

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


def test_a_layers_block_stays_out_of_the_heap_only_for_the_while():
    command = [sys.executable, "-c", _WHERE_BLOCKS_LIE]
    said = subprocess.check_output(command, env=os.environ | CPU_ALLOCATOR, text=True)
    assert said.split() == ["False", "True"]
