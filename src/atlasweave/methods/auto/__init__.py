"""The default method: forests find the atlases, patches fuse them, and a corrector finishes."""

from atlasweave.methods.auto.label import label
from atlasweave.methods.auto.learn import learn, prepare
from atlasweave.methods.auto.options import AutoOptions

__all__ = ["METHODS", "PRESETS", "learn", "prepare"]

METHODS = {"auto": label}
PRESETS = {"auto": {"default": AutoOptions()}}
