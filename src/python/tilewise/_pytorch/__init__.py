"""Drop-in replacements for PyTorch's own attention, built on the public functions."""
