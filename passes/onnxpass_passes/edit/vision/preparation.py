"""How images are prepared for a network, and the same in numpy, which the graph is held to."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, TypeAlias

import numpy as np

from onnxpass import Array, Case, Contract, DType, Feeds, Runner, TensorType, Trial

Resize: TypeAlias = Literal["letterbox", "stretch", "crop"]

GEOMETRY_OUTPUTS = ("image_scale", "image_offset")

# Heights and widths to try, as shares of the network's: a wide image, and a tall and smaller one.
_TRIAL_SHARES = (0.83, 1.71), (0.77, 0.43)


@dataclass(frozen=True)
class Preparation:
    """The way from uint8 images, [batch, height, width, channels], to one input of a network."""

    dtype: DType
    channels_last: bool
    bgr: bool
    resize: Resize | None
    size: tuple[int, ...]
    """The height and width to resize to."""
    scale: Array
    mean: Array
    std: Array
    fill: Array

    @property
    def normalizes(self) -> bool:
        """Whether pixels change their values."""
        return bool((self.scale != 1).any() or self.mean.any() or (self.std != 1).any())

    @property
    def channel_count(self) -> int:
        """The number of channels that the options are for, or 1 if they suit any."""
        return 3 if self.bgr else max(n.size for n in (self.scale, self.mean, self.std, self.fill))


@dataclass(frozen=True)
class PreparedInNumpy(Contract):
    """The new nodes give the pixels that numpy does, and the model what the original makes of them.

    These are two comparisons, because a network may amplify the rounding of an interpolation.
    """

    plans: Mapping[str, Preparation]
    parts: Mapping[str, Runner]
    """For each input, the new nodes alone, up to float32 pixels."""
    geometry: bool

    compared_with = "images prepared in numpy, and the original on those"

    def cases(self, trial: Trial) -> Iterator[Case]:
        for feeds in self._feeds(trial):
            old, added = dict(feeds), {}
            for name, plan in self.plans.items():
                part = self.parts[name]
                image = {part.inputs[0].name: feeds[name]}
                [(label, pixels)] = part.run(image).items()
                expected, scale, offset = _prepared(feeds[name], plan)
                yield Case(image, {label: expected}, runner=part)
                old[name] = (pixels if plan.dtype.is_float else pixels.round()).astype(
                    plan.dtype.numpy
                )
                if self.geometry:
                    added = dict(zip(GEOMETRY_OUTPUTS, (scale, offset), strict=True))
            yield Case(feeds, {**self.expected(trial, old), **added})

    def _feeds(self, trial: Trial) -> list[Feeds]:
        if not any(plan.resize for plan in self.plans.values()):
            return trial.after.usable_feeds(trial.given)
        found: list[Feeds] = []
        for shares in _TRIAL_SHARES:
            sizes: dict[str, int] = {}
            for spec in trial.after.inputs:
                if spec.name in self.plans:
                    assert isinstance(spec.type, TensorType) and spec.type.shape
                    sides = zip(
                        spec.type.shape[1:3], self.plans[spec.name].size, shares, strict=True
                    )
                    sizes |= {str(dim): int(size * share) + 1 for dim, size, share in sides}
            usable = trial.after.usable_feeds(trial.given, sizes, count=1)
            found += (feeds for feeds in usable if all(feeds is not seen for seen in found))
        return found


def _prepared(images: Array, plan: Preparation) -> tuple[Array, Array, Array]:
    """The pixels for the network, and the scale and offset of the images in them, as (x, y)."""
    pixels: Array = (images[..., ::-1] if plan.bgr else images).astype(np.float32)
    scale, offset = [1.0, 1.0], [0, 0]
    if plan.resize:
        ratios = [Fraction(plan.size[i], max(images.shape[i + 1], 1)) for i in range(2)]
        if plan.resize != "stretch":
            ratios = [min(ratios) if plan.resize == "letterbox" else max(ratios)] * 2
        for i, target in enumerate(plan.size):
            own = images.shape[i + 1]
            scaled = max(round(own * ratios[i]), 1)
            scale[i], offset[i] = scaled / own, int((target - scaled) / 2)
            places = np.arange(target) - offset[i]
            pixels = _interpolated(pixels, i + 1, places, scaled)
            np.moveaxis(pixels, i + 1, 0)[(places < 0) | (places >= scaled)] = plan.fill
    pixels = (pixels * plan.scale - plan.mean) / plan.std
    if not plan.channels_last:
        pixels = pixels.transpose(0, 3, 1, 2)
    prepared = np.ascontiguousarray(pixels, np.float32)
    return prepared, np.array(scale[::-1], np.float32), np.array(offset[::-1], np.float32)


def _interpolated(pixels: Array, axis: int, places: Array, scaled: int) -> Array:
    """The pixels at `places` of an axis that is resized to `scaled`, by the two nearest."""
    own = pixels.shape[axis]
    # In float32, as a runtime has it: far along a large image, float64 gives other weights.
    centres = (places.astype(np.float32) + 0.5) / (np.float32(scaled) / np.float32(own)) - 0.5
    centres = centres.clip(0, own - 1)
    low = centres.astype(np.int64)
    share = (centres - low).astype(np.float32).reshape([-1 if a == axis else 1 for a in range(4)])
    near, far = (np.take(pixels, index, axis) for index in (low, np.minimum(low + 1, own - 1)))
    return np.asarray(near * (1 - share) + far * share)
