"""Multi-atlas segmentation of 3D CT and MR scans."""

__version__ = "0.1.0"
