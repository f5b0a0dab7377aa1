"""The checksums of a `.bin` file, which is a zip archive whose tensors were filled in afterwards.

`torch.save` would compute them itself, but only with a whole shard in memory.
"""

import struct
import zipfile
import zlib
from pathlib import Path
from typing import BinaryIO

_BLOCK = 2**22
_LOCAL_HEADER = struct.Struct("<26xHH")
"""The lengths of the name and the extra field, which lie between it and the data."""
_DIRECTORY_HEADER = struct.Struct("<28xHHH12x")
"""The lengths of the name, the extra field and the comment, which follow it."""
_HAS_DESCRIPTOR, _DESCRIPTOR = 0x08, b"PK\x07\x08"
_CRC_IN_LOCAL_HEADER, _CRC_IN_DIRECTORY_HEADER = 14, 16


def add_checksums(path: Path) -> None:
    """Each entry has its CRC-32 twice: beside its data, and in the directory at the end."""
    with zipfile.ZipFile(path) as archive:
        entries, listed = archive.infolist(), archive.start_dir
    with path.open("r+b") as file:
        for entry in entries:
            _skip_header(file, entry.header_offset, _LOCAL_HEADER)
            crc = 0
            for done in range(0, entry.file_size, _BLOCK):
                crc = zlib.crc32(file.read(min(_BLOCK, entry.file_size - done)), crc)
            beside = entry.header_offset + _CRC_IN_LOCAL_HEADER
            if entry.flag_bits & _HAS_DESCRIPTOR:
                beside = file.tell() + len(_DESCRIPTOR)  # torch always writes this signature.
            for place in (beside, listed + _CRC_IN_DIRECTORY_HEADER):
                file.seek(place)
                file.write(crc.to_bytes(4, "little"))
            listed = _skip_header(file, listed, _DIRECTORY_HEADER)


def _skip_header(file: BinaryIO, start: int, header: struct.Struct) -> int:
    file.seek(start)
    return file.seek(start + header.size + sum(header.unpack(file.read(header.size))))
