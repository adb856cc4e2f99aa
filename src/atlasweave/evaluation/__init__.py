"""Scores, folds and paired tests."""
