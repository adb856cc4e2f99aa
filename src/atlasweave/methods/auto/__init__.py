"""The default method: forests find the atlases, they vote, and small networks finish."""

from atlasweave.methods.auto.atlas_poses import alike_in_pose, joined_in_pose
from atlasweave.methods.auto.fitting import learn, learn_further
from atlasweave.methods.auto.options import AutoOptions
from atlasweave.methods.auto.outline import label, prepare

__all__ = [
    "METHODS",
    "PRESETS",
    "alike_in_pose",
    "joined_in_pose",
    "learn",
    "learn_further",
    "prepare",
]

METHODS = {"auto": label}
PRESETS = {"auto": {"default": AutoOptions()}}
