"""The default method: forests find the atlases, they vote, and small networks finish."""

from atlasweave.methods.auto.options import AutoOptions
from atlasweave.methods.auto.outline import label, learn, prepare

__all__ = ["METHODS", "PRESETS", "learn", "prepare"]

METHODS = {"auto": label}
PRESETS = {"auto": {"default": AutoOptions()}}
