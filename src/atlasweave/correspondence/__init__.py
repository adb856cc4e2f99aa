"""Supervoxels, box features, forests and matches."""
