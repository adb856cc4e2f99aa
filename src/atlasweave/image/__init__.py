"""Grids, scans and label maps; resampling, filters and intensities."""
