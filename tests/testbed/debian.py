"""Packages of any Debian suite, unpacked into a folder with all that they need, libc included.

Nothing is installed, and the system's apt state is neither read nor changed.
"""

import platform
import sysconfig
import tempfile
from pathlib import Path

from tests.testbed.cache import output_of

KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
TRIPLET = sysconfig.get_config_var("MULTIARCH")


def own_suite():
    return platform.freedesktop_os_release()["VERSION_CODENAME"]


def mirror():
    """Where this system takes its own suite from."""
    query = ("indextargets", "--no-release-info", "--format", "$(REPO_URI)")
    found = output_of("apt-get", *query, f"Release: {own_suite()}", "Component: main").split()
    assert found, f"apt has no source for {own_suite()}/main"
    return found[0]


def unpack(suite, packages, folder, alone=False):
    """`alone` leaves out what the packages need."""
    with tempfile.TemporaryDirectory(prefix="apt-") as name:
        state = Path(name)
        for part in ("empty", "lists/partial", "archives/partial"):
            (state / part).mkdir(parents=True)
        (state / "status").touch()
        (state / "sources.list").write_text(f"deb [signed-by={KEYRING}] {mirror()} {suite} main\n")
        # The system's hooks would clean the system's cache.
        (state / "apt.conf").write_text("#clear APT::Update;\n")
        settings = {
            "Dir::Etc::sourcelist": state / "sources.list",
            "Dir::Etc::sourceparts": state / "empty",
            "Dir::State": state,
            "Dir::State::status": state / "status",
            "Dir::Cache": state,
            "Dir::Cache::pkgcache": "pkgcache.bin",
            "Acquire::Languages": "none",
            "Acquire::Retries": 5,
        }
        apt = ["apt-get", "-qq", "-c", state / "apt.conf"]
        apt += [f"-o{key}={value}" for key, value in settings.items()]
        output_of(*apt, "update", "--error-on=any")
        fetch = ["download"] if alone else ["install", "--download-only", "--no-install-recommends"]
        output_of(*apt, *fetch, *packages, cwd=state / "archives")
        for merged in ("bin", "sbin", "lib", "lib64"):
            (folder / "usr" / merged).mkdir(parents=True, exist_ok=True)
            (folder / merged).symlink_to(f"usr/{merged}")
        for package in sorted(state.glob("archives/*.deb")):
            extract = 'dpkg-deb --fsys-tarfile "$0" | tar -x --keep-directory-symlink -C "$1"'
            output_of("bash", "-o", "pipefail", "-c", extract, package, folder)


def libraries(folder):
    return folder / "usr" / "lib" / TRIPLET


def relocate(folder, programs, plugins=None):
    """Make the programs use the folder's libraries. The package `patchelf` must be in it.

    LD_LIBRARY_PATH would not do: jobs would inherit it, and their Python would get this libc.
    """
    loader = next(libraries(folder).glob("ld-linux*.so.*"))
    patchelf = (loader, "--library-path", libraries(folder), folder / "usr" / "bin" / "patchelf")
    path = ":".join(map(str, filter(None, (libraries(folder), plugins))))
    for program in programs:
        output_of(*patchelf, "--set-interpreter", loader, program)
        output_of(*patchelf, "--remove-rpath", program)
        # Unlike a RUNPATH, an RPATH also holds for what the program's libraries load.
        output_of(*patchelf, "--force-rpath", "--set-rpath", path, program)
    if plugins:
        output_of(*patchelf, "--remove-rpath", *filter(is_binary, plugins.glob("*.so")))


def is_binary(path):
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"
