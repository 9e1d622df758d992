"""The plan as plain array API calls. It compiles nothing, and defines what the others must do.

`engine` takes a step, `target` steps one parameter in it, and `computed` is what rules see.
"""
