"""Distances, spatial context, patch search, votes, the corrector and the graph cut."""
