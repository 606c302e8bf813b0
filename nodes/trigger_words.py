"""The node that reads a LoRA's trigger words, for a prompt."""

from ..lora.core.value import Lora
from ..lora.files.metadata import stated_triggers, trigger_words
from ..lora.presentation import panels
from .schema import LORA, Node, Result, field, result


class TriggerWords(Node):
    """Gives a LoRA's trigger words, as text for a prompt."""

    title = "LoRA Trigger Words"
    menu = "inspect"
    required = {"lora": field(LORA, "A LoRA. A merge has the words of all its inputs.")}
    outputs = {"words": ("STRING", "The words between commas; empty if the file names none.")}

    def run(self, lora: Lora) -> Result:
        words = ", ".join(trigger_words(lora.metadata))
        guess = "The file states none. These are the tags that its training captions share."
        panel = panels.message(words, warnings=[] if stated_triggers(lora.metadata) else [guess])
        return result(panel if words else panels.message("The file names no trigger words"), words)
