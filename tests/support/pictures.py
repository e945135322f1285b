"""Image files for tests, sound and damaged."""

import base64
import io
import struct
import zlib

from PIL import Image


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def plain(colour="red", size=(64, 48)):
    return saved(Image.new("RGB", size, colour))


def data_url(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def declaring(width, height, kind="PNG"):
    """Returns a file of a few pixels, whose header gives this size."""
    content = saved(Image.new("RGB", (8, 8)), kind)
    if kind == "PNG":
        header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
        return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]
    start, size = {
        "JPEG": (content.find(b"\xff\xc0") + 5, struct.pack(">HH", height, width)),
        "WEBP": (26, struct.pack("<HH", width, height)),
        "GIF": (6, struct.pack("<HH", width, height)),
        "BMP": (18, struct.pack("<II", width, height)),
    }[kind]
    return content[:start] + size + content[start + len(size) :]
