"""Rules at work on the caller's own arrays, without an Optimizer."""
