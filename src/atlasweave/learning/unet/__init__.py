"""A small U-Net that draws the structures anew, from a scan and the atlases' vote on it."""
