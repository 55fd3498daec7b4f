"""The auction rule and the compiled kernels that apply it."""
