"""Tells files apart by their first bytes, so that each reader can name one that is not its own."""

from enum import StrEnum

MAGIC = b"\x89UPD\r\n\x1a\n"  # as in PNG, a transfer in text mode would spoil it
TELLING_BYTES = 24


class Kind(StrEnum):
    """A kind of file that its first bytes reveal. The value describes it in errors."""

    CHECKPOINT = "a checkpoint, which updaters.load reads"
    ZIP = (
        "a zip, such as a torch.save file, or a DL4J model, which updaters.interop.dl4j.load reads"
    )
    SAFETENSORS = "a safetensors file, which updaters.interop.safetensors.load reads"
    PICKLE = "a pickle"
    NUMPY = "a numpy array"
    LFS = "a Git LFS pointer, which stands in for the file until `git lfs pull` fetches it"
    JSON = "JSON, such as a config"


_BEGINNINGS = {
    MAGIC: Kind.CHECKPOINT,
    b"PK\x03\x04": Kind.ZIP,
    b"PK\x05\x06": Kind.ZIP,
    b"\x80": Kind.PICKLE,
    b"\x93NUMPY": Kind.NUMPY,
    b"version https://git-lfs": Kind.LFS,
    b"{": Kind.JSON,
}


def kind_by(start: bytes) -> Kind | None:
    if start[8:9] == b"{" and start[4:8] == bytes(4):
        return Kind.SAFETENSORS
    return next((kind for magic, kind in _BEGINNINGS.items() if start.startswith(magic)), None)
