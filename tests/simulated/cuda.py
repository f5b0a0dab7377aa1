"""`torch.cuda` for the simulated device. A CPU build of torch has the module but not its C half."""

import contextlib
import functools
import time
from dataclasses import dataclass

import torch

from tests.simulated import library

_state = library.state()


@dataclass
class Properties:
    name: str = "Simulated H100 80GB HBM3"
    major: int = 9
    minor: int = 0
    total_memory: int = _state.limit
    multi_processor_count: int = 132
    uuid: str = "simulated"


properties = Properties()
"""What every device says of itself. A test may change it: 7.0 is a V100, and 8.0 an A100."""

_replacements = {}


def _replaces(*names):
    """Marks what takes the place of these names of `torch.cuda`, by default of its own name."""

    def mark(replacement):
        _replacements.update(dict.fromkeys(names or [replacement.__name__], replacement))
        return replacement

    return mark


def install():
    for name, shared in _replacements.items():
        # Dynamo has a rule for each of these names, and refuses a function with two.
        replacement = shared if isinstance(shared, type) else _copy_of(shared)
        for module in (torch.cuda, torch.cuda.memory, torch.cuda.random):
            if hasattr(module, name):
                setattr(module, name, replacement)
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = _nothing
    torch.UntypedStorage.resize_ = _resize_storage
    torch.UntypedStorage.clone = _clone_storage


def _copy_of(function):
    return functools.wraps(function)(lambda *arguments, **options: function(*arguments, **options))


@_replaces("_lazy_init", "init", "empty_cache", "manual_seed", "manual_seed_all")
def _nothing(*_, **__):
    """Freed memory is not cached, and the default generator is the host's."""


@_replaces("is_available", "is_initialized")
def _yes():
    return True


@_replaces()
def is_current_stream_capturing():
    return False


# ---- Devices ----


@_replaces()
def device_count():
    return _state.devices


@_replaces()
def current_device():
    return library.loaded().simulated_current_device()


@_replaces()
def set_device(device):
    index = device if isinstance(device, int) else torch.device(device).index
    if index >= device_count():
        raise RuntimeError("CUDA error: invalid device ordinal")
    library.loaded().simulated_set_device(index)


@_replaces("_exchange_device", "_maybe_exchange_device")
def _exchange_device(index):
    """For `with torch.cuda.device(...)`. A negative index changes nothing."""
    if index < 0:
        return -1
    before = current_device()
    set_device(index)
    return before


@_replaces()
def get_device_properties(device=None):
    return properties


@_replaces()
def is_bf16_supported(including_emulation=True):
    return including_emulation or properties.major >= 8


@_replaces()
def get_rng_state(device="cuda"):
    return torch.get_rng_state()


@_replaces()
def set_rng_state(new_state, device="cuda"):
    torch.set_rng_state(new_state)


# ---- Streams. Work is done at once, so all of them are the same one. ----


@_replaces()
class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0):
        return super().__new__(cls, torch.device("cuda", current_device()))

    def __init__(self, device=None, priority=0):
        pass

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event


@_replaces()
class Event(torch.Event):
    def __new__(cls, *_, **__):
        return super().__new__(cls, "cuda")

    def __init__(self, *_, **__):
        self.recorded = None

    def record(self, stream=None):
        self.recorded = time.perf_counter()

    def elapsed_time(self, end):
        return 1e3 * (end.recorded - self.recorded)

    def synchronize(self):
        synchronize()


@_replaces("current_stream", "default_stream")
def _only_stream(device=None):
    return Stream()


_replaces("set_stream")(_nothing)


@_replaces()
def stream(stream):
    return contextlib.nullcontext()


@_replaces()
def synchronize(device=None):
    Stream().synchronize()


@_replaces()
def set_sync_debug_mode(debug_mode):
    names = {"default": 0, "warn": 1, "error": 2}
    _state.sync_debug_mode = names.get(debug_mode, debug_mode)


@_replaces()
def get_sync_debug_mode():
    return _state.sync_debug_mode


# ---- Memory, which is counted over all devices of the process. ----


@_replaces()
def memory_stats(device=None):
    """`memory_allocated` and its kin read this."""
    return {
        f"{kind}_bytes.all.{moment}": size
        for kind in ("allocated", "reserved")
        for moment, size in (("current", _state.allocated), ("peak", _state.peak))
    }


@_replaces()
def reset_peak_memory_stats(device=None):
    _state.peak = _state.allocated


@_replaces()
def mem_get_info(device=None):
    return properties.total_memory - _state.allocated, properties.total_memory


def set_capacity(size):
    """Make the device this small. An allocation beyond that raises `torch.OutOfMemoryError`."""
    properties.total_memory = _state.limit = size


@_replaces()
def set_per_process_memory_fraction(fraction, device=None):
    _state.limit = int(fraction * properties.total_memory)


def _resize_storage(storage, size, on_host=torch.UntypedStorage.resize_):
    if storage.device.type != "cuda":
        return on_host(storage, size)
    torch.ops.simulated.resize_storage(storage, size)
    return storage


def _clone_storage(storage, on_host=torch.UntypedStorage.clone):
    if storage.device.type != "cuda":
        return on_host(storage)
    whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return whole.clone().untyped_storage()
