"""Data sets: finding their cases, reading them, and checking them."""
