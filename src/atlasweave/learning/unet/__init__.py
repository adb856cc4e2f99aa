"""A small U-Net that segments the structures anew, from a scan and the atlases' vote on it."""
