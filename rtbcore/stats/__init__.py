"""Seeded random streams and row samples."""
