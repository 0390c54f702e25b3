"""The built-in passes. They use only the public API, and register as any plugin does."""

from onnxpass_passes.cleanup import *  # noqa: F403
from onnxpass_passes.edit import *  # noqa: F403
from onnxpass_passes.fuse import *  # noqa: F403
from onnxpass_passes.legalize import *  # noqa: F403
from onnxpass_passes.optimize import Optimize as Optimize
from onnxpass_passes.speed import *  # noqa: F403
from onnxpass_passes.speed.convolution import *  # noqa: F403
from onnxpass_passes.speed.transformer import *  # noqa: F403
