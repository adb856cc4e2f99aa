"""Scores, cross-validation and reports."""
