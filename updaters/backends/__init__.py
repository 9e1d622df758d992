"""The back ends, which run what `step` describes."""
