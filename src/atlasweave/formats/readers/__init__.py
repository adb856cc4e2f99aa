"""A reader for each format of volume file, and what their headers say."""
