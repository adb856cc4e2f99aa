"""Finding the atlases' region in a scan."""
