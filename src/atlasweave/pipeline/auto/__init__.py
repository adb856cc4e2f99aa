"""The default method: forests find the atlases, patches fuse them, and a corrector finishes."""

from atlasweave.pipeline.auto.label import label
from atlasweave.pipeline.auto.learn import learn, prepare
from atlasweave.pipeline.auto.options import AutoOptions

__all__ = ["METHODS", "PRESETS", "learn", "prepare"]

METHODS = {"auto": label}
PRESETS = {"auto": {"default": AutoOptions()}}
