"""Turns a rule's maths into fused, vectorised, threaded loops. The only importer of numba.

`maths` composes one step, `expression` traces it, `codegen` and `compiler` make machine code of
the trace, and `engine` has `driver` run that code over the tables that `spans` cuts.
"""
