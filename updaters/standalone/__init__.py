"""Applies rules to the caller's own arrays, without an Optimizer."""
