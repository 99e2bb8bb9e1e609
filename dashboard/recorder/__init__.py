"""The parts of `dashboard.record`. They need only the standard library."""
