"""What purges, full disks and crashes do to a file."""


def remove(path):
    path.unlink()


def cut_short(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2])


def zero_inside(path):
    """The size stays, as after a crash of the node that was writing."""
    content = bytearray(path.read_bytes())
    middle = slice(len(content) // 2, len(content) * 3 // 4)
    content[middle] = bytes(len(content[middle]))
    path.write_bytes(content)


KINDS = [remove, cut_short, zero_inside]


def contents(folder):
    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}
