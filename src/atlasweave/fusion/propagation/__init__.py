"""From labels that were drawn on some voxels to the voxels around them."""
