"""Build, segment and match: the methods, and where they run."""
