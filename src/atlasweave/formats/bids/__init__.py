"""The Brain Imaging Data Structure: file names, images and their labels."""
