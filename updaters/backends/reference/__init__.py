"""The plan as plain array API calls. It compiles nothing, and defines what the others must do.

`engine` takes a step, and `targets` steps the parameters in it.
`streams` loads and stores their arrays,
`computed` is what rules see, and `whole` calls the rules that take arrays.
"""
