"""DICOM: image series in, and SEG and RTSTRUCT in and out."""
