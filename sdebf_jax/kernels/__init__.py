"""Pure JAX functions that compose with `jit`, `vmap` and `grad`."""
