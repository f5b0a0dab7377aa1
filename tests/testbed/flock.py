"""A file system without flock, such as Cray's DVS (errno 524) or NFS without lockd (37)."""

from tests.testbed import cache

SOURCE = """
#include <errno.h>
#include <stdlib.h>

int flock(int descriptor, int operation) {
    const char *number = getenv("FLOCK_ERRNO");
    errno = number ? atoi(number) : ENOSYS;
    return -1;
}
"""


def failing(errno):
    """The variables under which every flock fails with that errno."""

    def build(folder):
        cache.output_of(
            "cc", "-shared", "-fPIC", "-o", folder / "flock.so", "-xc", "-", input=SOURCE
        )

    library = cache.built("flock", SOURCE, build) / "flock.so"
    return {"LD_PRELOAD": str(library), "FLOCK_ERRNO": str(errno)}
