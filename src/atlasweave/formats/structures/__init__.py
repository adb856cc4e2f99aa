"""Structures: their names and colours, their sides, their overlaps, and the choice of them."""
