"""Multi-atlas segmentation of 3D CT and MR scans."""
