"""Fused, vectorised, threaded loops on the CPU.

`codegen` and `compiler` make machine code of a trace. `engine` has `driver` run that code over
what `tables` and `spans` lay out. Rules that take sums are `passes`, which `walker` runs over `jobs`.
"""
