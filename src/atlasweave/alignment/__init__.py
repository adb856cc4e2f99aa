"""Affine and deformable alignment."""
