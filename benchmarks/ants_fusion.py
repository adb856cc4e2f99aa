"""The peer: ANTsPy's SyN and joint label fusion for one scan. Prints its CPU seconds.

Arguments: DATASET SCAN OUTPUT VOXEL_MM SEARCH_RADIUS. A voxel size of 0 keeps the scan's own.
"""

import sys
import time
from pathlib import Path

import ants

dataset, scan, output, voxel_mm, radius = sys.argv[1:]


def read(path, *, nearest=False):
    image = ants.image_read(str(path))
    if float(voxel_mm):
        image = ants.resample_image(image, [float(voxel_mm)] * 3, False, int(nearest))
    return image if nearest else ants.iMath(image, "Normalize")


target, images, labels = read(scan), [], []
for path in sorted(Path(dataset).glob("imagesTr/*.nii.gz")):
    found = ants.registration(target, read(path), "SyN")
    own = read(Path(dataset) / "labelsTr" / path.name, nearest=True)
    images.append(found["warpedmovout"])
    labels.append(ants.apply_transforms(target, own, found["fwdtransforms"], "nearestNeighbor"))
mask = target.new_image_like(sum(own.numpy() for own in labels).clip(0, 1))
fused = ants.joint_label_fusion(
    target,
    mask,
    images,
    label_list=labels,
    usecor=True,
    r_search=int(radius),
    max_lab_plus_one=True,
)
result = ants.resample_image_to_target(fused["segmentation"], ants.image_read(scan), "genericLabel")
result.to_file(output)
print(time.process_time())
