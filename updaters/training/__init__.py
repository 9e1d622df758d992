"""A training run: its steps, and how it is saved, restored and carried into another model."""
