"""The ways to label a scan."""
