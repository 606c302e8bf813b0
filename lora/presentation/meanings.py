"""What the figure that leads a panel means for the user, and what to do if it is bad.

The thresholds come from the measurements in docs/pictures.md, under "Reading the figures".
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

_CLOSE = 0.1  # The docs compare sizes at this image error.
_FAR = 0.5  # Beyond this error, a result is more than half the way to having no LoRA.
_IMAGE_OVER_EFFECT = 2  # An image's error was this many times the effect error, in the median.
_REMEDY = "Allow a larger size, merge by fit, or add Refit LoRA."


class Meaning(NamedTuple):
    text: str
    warnings: list[str]


def of_error(report: Mapping[str, Any]) -> Meaning:
    """For a report with an `error`, and with an `effect_error` if the LoRA was calibrated."""
    if "effect_error" in report:
        text = "This is an estimate. In our tests, the images changed about twice as much."
        advice = "The images will clearly change. Allow a larger size, or add Refit LoRA."
        return Meaning(text, [advice] * (_IMAGE_OVER_EFFECT * report["effect_error"] > _FAR))
    text = "That much of the weight change is lost. Measure LoRA shows what it does to images."
    advice = "Much of the LoRA is lost. Allow a larger size, or use Calibrate LoRA first."
    return Meaning(text if report["error"] else "", [advice] * (report["error"] > _FAR))


def of_distance(error: float, what: str) -> Meaning:
    """For the measured distance of images or predictions from those of the full LoRA."""
    if error <= _CLOSE:
        return Meaning(f"The {what} are close to those of the full LoRA.", [])
    text = f"0% is the {what} of the full LoRA, and 100% is as far from them as no LoRA."
    if error >= 1:
        return Meaning(text, [f"This is worse than using no LoRA. Do not keep it. {_REMEDY}"])
    return Meaning(text, [f"The {what} clearly differ. {_REMEDY}"] * (error > _FAR))
