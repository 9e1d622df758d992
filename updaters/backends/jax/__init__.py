"""The reference's maths on `jax.numpy`: functions from arrays to new arrays, for `jit` to compile."""
