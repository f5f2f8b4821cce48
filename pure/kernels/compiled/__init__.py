"""CPU kernels that Numba compiles on first use. Import them only where ``choice.uses_compiled()`` is true."""
