"""Edits: passes that change what a model takes or computes."""

from onnxpass_passes.edit.dynamic import *  # noqa: F403
from onnxpass_passes.edit.interface import *  # noqa: F403
from onnxpass_passes.edit.structure import *  # noqa: F403
from onnxpass_passes.edit.subgraphs import *  # noqa: F403
from onnxpass_passes.edit.vision import *  # noqa: F403
