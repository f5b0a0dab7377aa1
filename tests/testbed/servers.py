"""llama.cpp and Ollama from conda-forge, and llama.cpp's converter from Debian."""

import os
import shutil

from tests.testbed import cache, debian

CONVERTER = ("llama.cpp-tools", "python3-gguf")


def what_is_missing():
    lacking = [name for name in ("micromamba", "apt-get") if not shutil.which(name)]
    return f"{lacking[0]}, which fetches their programs, is missing" if lacking else None


def installed():
    """The variables under which the launcher finds them."""

    def unpack(folder):
        debian.unpack("sid", CONVERTER, folder, alone=True)
        shutil.rmtree(folder / "usr" / "bin")  # These would need sid's libraries.

    def link(folder):
        # Nothing else of the prefixes may get onto the PATH. In one, Ollama would load
        # llama.cpp's ggml.
        llama = cache.from_conda_forge("llama.cpp", "llama.cpp=*=cpu*")
        ollama = cache.from_conda_forge("ollama", "ollama=*=cpu*")
        for program in (llama / "llama-server", llama / "llama-quantize", ollama / "ollama"):
            (folder / program.name).symlink_to(program)

    return {
        "LLAMA_CPP": str(cache.built("converter", CONVERTER, unpack)),
        "PATH": f"{cache.built('servers', 'links', link)}:{os.environ['PATH']}",
    }
