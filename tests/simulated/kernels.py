"""Operations that only CUDA has, or has for more dtypes than a CPU, by their definitions."""

import functools

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.simulated import flash

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")


def install():
    definitions = {
        "_flash_attention_forward": flash.forward,
        "_flash_attention_backward": flash.backward,
        "histc": _histc,
        "mm.dtype": _with_out_dtype(torch.mm),
        "bmm.dtype": _with_out_dtype(torch.bmm),
        "addmm.dtype": _with_out_dtype(torch.addmm),
        "_softmax": _with_half_to_float(aten._softmax),
        "_log_softmax": _with_half_to_float(aten._log_softmax),
        "_softmax_backward_data": _with_input_dtype(aten._softmax_backward_data),
        "_log_softmax_backward_data": _with_input_dtype(aten._log_softmax_backward_data),
    }
    for name, definition in definitions.items():
        _library.impl(name, _kernel(name, definition), "CUDA")


def _kernel(name, definition):
    """Runs a function of host tensors as one operation of the device, which no one waits for."""

    @functools.wraps(definition)
    def kernel(*arguments, **options):
        given = (arguments, options)
        devices = {one.device for one in tree_leaves(given) if torch.is_tensor(one)}
        if len(devices) > 1:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {name} got them on "
                + " and ".join(sorted(map(str, devices)))
            )
        with torch.autocast("cpu", enabled=False):
            arguments, options = tree_map_only(torch.Tensor, torch.ops.simulated.host_alias, given)
            results = definition(*arguments, **options)
            back = functools.partial(_device_copy, *devices)
            return tree_map_only(torch.Tensor, back, results)

    return kernel


def _device_copy(device, host):
    return torch.ops.simulated.device_copy(host, device)


def _histc(values, bins=100, min=0, max=0):
    return torch.histc(values.double(), bins, min, max).to(values.dtype)


def _with_out_dtype(multiply):
    def definition(*arguments, **options):
        *factors, out_dtype = arguments
        left, right = factors[-2:]
        if left.dtype != right.dtype or out_dtype not in (left.dtype, torch.float32):
            raise RuntimeError("out_dtype must be the dtype of both factors, or float32")
        return multiply(*(one.float() for one in factors), **options).to(out_dtype)

    return definition


def _with_half_to_float(softmax):
    def definition(scores, dim, half_to_float):
        return softmax(scores.float() if half_to_float else scores, dim, False)

    return definition


def _with_input_dtype(backward):
    def definition(gradient, output, dim, input_dtype):
        return backward(gradient, output, dim, gradient.dtype).to(input_dtype)

    return definition
