"""PEFT's CUDA extension for BOFT."""

from launcher.compat.patching import assign


def do_without_extension() -> None:
    """Call this before BOFT's layers are made, so that they are the same on every machine.

    PEFT would compile the extension in each rank, again for each layer if that fails. Where it
    succeeds, PEFT also hands it tensors that are on the CPU, as a merge's are.
    """
    from peft.tuners.boft import layer

    assign(layer, "_FBD_CUDA", False)  # None means that it has yet to be tried.
