"""The operators of sparse layers: their definition, a portable form in torch's operations, and a compiled form."""
