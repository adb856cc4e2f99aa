"""Distances, spatial context, patch search, votes, the graph cut, and spreading drawn labels."""
