"""Seeded random problems, each timed beside every peer that takes it."""
