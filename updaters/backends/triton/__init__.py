"""Fused GPU kernels, written as Triton source from the same trace as the CPU's loops.

`layout.py` cuts the work into tiles, `source.py` writes a kernel for them, and `engine.py` launches.
"""
