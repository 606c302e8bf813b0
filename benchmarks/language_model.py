"""Calibrated cuts on a transformer: GPT-2 with the test data's Tigrinya LoRA.

The figure is the KL divergence from the whole LoRA's predictions, over that of the bare model. The
texts are the LoRA's own, and those that judge come from other prompts than those that calibrate.
"""

import os
from pathlib import Path

import torch
from result_tables import print_head, print_row
from transformers import AutoModelForCausalLM, AutoTokenizer

import lora_spectra as ls
from lora_spectra import attach

PROMPTS = "ሰላም ", "ትማሊ ", "ሓደ ሰብ", "ኣብ ዓዲ", "እዚ ናይ", "ንሕና ", "ከመይ ", "ሎሚ ኣብ"
ENGLISH = (
    "The river rose all night, and by morning the lower town had moved its carts and its goats to "
    "the hill. Nobody remembered a wetter spring, and the ferry did not cross for nine days."
)


@torch.no_grad()
def main() -> None:
    data = Path(os.environ.get("LORA_SPECTRA_DATA", "../shared/data"))
    lora = ls.load(data / "real" / "gpt2-peft")
    model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2").eval()
    words = AutoTokenizer.from_pretrained("openai-community/gpt2")
    starts = torch.tensor([words(prompt).input_ids[:9] for prompt in PROMPTS])
    torch.manual_seed(0)
    with attach(model, [lora]):
        options = {"do_sample": True, "max_new_tokens": 55, "min_new_tokens": 55, "pad_token_id": 0}
        texts = model.generate(starts, attention_mask=torch.ones_like(starts), **options)
    judged = texts[4:], torch.tensor([words(ENGLISH).input_ids])

    def predictions(x: ls.Lora) -> list[torch.Tensor]:
        with attach(model, [x]):
            return [model(text).logits.log_softmax(-1) for text in judged]

    whole = predictions(lora)

    def divergences(x: ls.Lora) -> torch.Tensor:
        pairs = zip(whole, predictions(x), strict=True)
        return torch.stack([(p.exp() * (p - q)).sum(-1).mean() for p, q in pairs])

    def run() -> None:
        for text in texts[:4].split(1):
            model(text, use_cache=False)

    seen, report = ls.calibrate(model, lora, run)
    assert not (report["unseen"] or report["warnings"]), report
    bare, sizes = divergences(ls.Lora({})), ls.inspect(lora, channels=False)["rank_curve"]
    print_head("bytes of rank", "text", "uniform", "weights", "calibrated")
    for point in (sizes[rank - 1] for rank in (1, 2, 4)):
        cuts = [ls.resize(lora, rank=point["rank"])]
        cuts += [ls.resize(x, size_mb=point["bytes"] / 1e6) for x in (lora, seen)]
        errors = torch.stack([divergences(small) / bare for small, _ in cuts], 1).tolist()
        for text, row in zip(("Tigrinya", "English"), errors, strict=True):
            print_row([point["rank"], text, *row])


if __name__ == "__main__":
    main()
