"""Runs a config under Hugging Face's Trainer and its subclasses."""

from updaters.errors import require

require("transformers", "transformers")

from updaters.interop.transformers.trainer import attach  # noqa: E402

__all__ = ["attach"]
