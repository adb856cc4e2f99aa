"""The estimate of cluster.py, for each data set's library and test scans."""

from cluster import estimate
from common import arguments, built_library

if __name__ == "__main__":
    given = arguments(__doc__, parts=["hippocampus", "cardiac", "abdomen"])
    for name in given.parts:
        library, _ = built_library(given, name)
        estimate(library, sorted((given.data / name / "imagesTs").glob("*.nii.gz")))
