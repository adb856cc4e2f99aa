"""Correspondences between two unlabelled scans."""
