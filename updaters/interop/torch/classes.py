"""The classes with torch's signatures. Editors read them from the stub beside this file."""

from updaters.interop.torch.signatures import classes

globals().update(_classes := classes())
__all__ = [*_classes]
