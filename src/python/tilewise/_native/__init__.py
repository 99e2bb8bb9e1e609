"""The C ABI and the calls into it. Nothing here imports an array framework."""
