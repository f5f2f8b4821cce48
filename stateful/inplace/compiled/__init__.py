"""Numba kernels that write to tensors in place. Import them only where ``tensors.can_run_compiled()`` is true."""
