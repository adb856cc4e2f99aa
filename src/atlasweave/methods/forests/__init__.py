"""The methods of the supervoxel-forest paper."""
