"""Files and data sets in, files out, and checks."""
