"""The base of the nodes that sample: after their own inputs, they take what KSampler takes."""

from .host.sampling import sampler_choices
from .schema import Inputs, Node, field


class Sampler(Node):
    menu = "images"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Inputs]:
        samplers, schedulers = sampler_choices()
        settings = {
            "positive": field("CONDITIONING", "The prompt, with the LoRA's trigger words."),
            "negative": field("CONDITIONING", "The negative prompt."),
            "latent_image": field("LATENT", "The latent to denoise. A batch of 1 to 4 is enough."),
            # A new seed for each run would sample again whenever a later node is changed.
            "seed": field(
                "INT",
                "The seed of the noise.",
                default=0,
                min=0,
                max=2**64 - 1,
                control_after_generate="fixed",
            ),
            "steps": field("INT", "As in KSampler.", default=20, min=1, max=10000),
            "cfg": field(
                "FLOAT", "As in KSampler.", default=8.0, min=0.0, max=100.0, step=0.1, round=0.01
            ),
            "sampler_name": field(samplers, "As in KSampler."),
            "scheduler": field(schedulers, "As in KSampler."),
            "denoise": field("FLOAT", "As in KSampler.", default=1.0, min=0.0, max=1.0, step=0.01),
        }
        return {"required": {**cls.required, **settings}, "optional": cls.optional}
