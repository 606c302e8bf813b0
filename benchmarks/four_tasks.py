"""Four small tasks, and a LoRA for each on the first three blocks of all-MiniLM-L6-v2.

The tasks are the class of a WordNet gloss, the polarity of a word in the VADER lexicon, the
language of a word in pyspellchecker's lists, and scikit-learn's handwritten digits. Class heads are
frozen embeddings of the class names, so all that is learnt sits in the LoRA.
"""

import gzip
import json
import random
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from sklearn.datasets import load_digits
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize
from transformers import AutoModel, AutoTokenizer

from lora_spectra.lora.core.layers import LowRank
from lora_spectra.lora.core.value import Lora

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BLOCKS, RANK, STEPS, BATCH = 3, 16, 150, 32
VALIDATION, TEST = 150, 400

_GLOSS_CLASSES = {
    4: "act", 5: "animal", 6: "artifact", 8: "body", 10: "communication", 13: "food",
    14: "group", 15: "location", 18: "person", 20: "plant", 26: "state", 27: "substance",
}  # fmt: skip
_LANGUAGES = {
    "en": "english", "de": "german", "es": "spanish", "fr": "french", "it": "italian", "nl": "dutch"
}  # fmt: skip
_DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")

Texts = dict[str, list[str]]  # by class


def _glosses(wordnet: Path) -> Texts:
    glosses: Texts = {name: [] for name in _GLOSS_CLASSES.values()}
    for line in (wordnet / "data.noun").read_text().splitlines():
        if line[0] != " " and (name := _GLOSS_CLASSES.get(int(line.split()[1]))):
            glosses[name].append(" ".join(line.split("|")[1].split()[:6]))
    return glosses


def _polar_words() -> Texts:
    words: Texts = {"negative": [], "positive": []}
    for line in (files("vaderSentiment") / "vader_lexicon.txt").read_text("utf-8").splitlines():
        word, value = line.split("\t")[:2]
        if word.isalpha():
            words["positive" if float(value) > 0 else "negative"].append(word)
    return words


def _common_words() -> Texts:
    words = {}
    for code, name in _LANGUAGES.items():
        packed = (files("spellchecker") / "resources" / f"{code}.json.gz").read_bytes()
        counts = json.loads(gzip.decompress(packed))
        words[name] = sorted((w for w in counts if len(w) > 5), key=counts.get, reverse=True)[:6000]
    return words


def _balanced(texts: Texts) -> list[tuple[str, int]]:
    chance, count = random.Random(0), min(1500, *map(len, texts.values()))
    distinct = [sorted(set(group)) for group in texts.values()]
    return [(t, c) for c, g in enumerate(distinct) for t in chance.sample(g, min(count, len(g)))]


def _base_model() -> Any:
    model = AutoModel.from_pretrained(MODEL, num_hidden_layers=BLOCKS, add_pooling_layer=False)
    return model.eval().requires_grad_(False)


def _encode(model: Any, x: Tensor, mask: Tensor) -> Tensor:
    states = model(inputs_embeds=x, attention_mask=mask).last_hidden_state
    return normalize((states * mask[..., None]).sum(1))


class Tasks:
    def __init__(self, wordnet: Path) -> None:
        self._model, self._tokenizer = _base_model(), AutoTokenizer.from_pretrained(MODEL)
        modules = self._model.named_modules()
        self._layers = {name: x for name, x in modules if isinstance(x, torch.nn.Linear)}
        self._weights = {name: x.weight.clone() for name, x in self._layers.items()}

        tasks: dict[str, tuple[Any, ...]] = {}
        for task, texts, length in [
            ("gloss", _glosses(wordnet), 8),
            ("polarity", _polar_words(), 4),
            ("language", _common_words(), 4),
        ]:
            rows, labels = zip(*_balanced(texts), strict=True)
            tasks[task] = list(texts), *self._embed(rows, length), torch.tensor(labels)
        digits, chance = load_digits(), torch.Generator().manual_seed(0)
        strips = (
            torch.tensor(digits.data).float().view(-1, 4, 16) / 16 - 0.3
        )  # four tokens an image
        tokens = strips @ torch.randn(16, self._model.config.hidden_size, generator=chance) * 0.04
        mask = torch.ones(len(strips), 4, dtype=torch.long)
        tasks["digits"] = _DIGITS, tokens, mask, torch.tensor(digits.target)

        self.names, self._heads, self._data = list(tasks), {}, {}
        for task, (classes, *columns) in tasks.items():
            head = _encode(self._model, *self._embed(classes, 8))
            self._heads[task] = 20 * normalize(head - head.mean(0))
            order = torch.randperm(len(columns[0]), generator=chance)
            parts = order.tensor_split([VALIDATION, VALIDATION + TEST])
            for split, rows in zip(("validation", "test", "train"), parts, strict=True):
                self._data[task, split] = [column[rows] for column in columns]

    def train(self, seed: int, cache: Path) -> Any:
        """A PEFT model with an adapter for each task, under its name."""
        peft = None
        for number, task in enumerate(self.names):
            torch.manual_seed(100 * seed + number)
            config = LoraConfig(r=RANK, lora_alpha=RANK, target_modules=list(self._layers))
            if peft is None:
                peft = get_peft_model(_base_model(), config, adapter_name=task)
            else:
                peft.add_adapter(task, config)
            peft.eval().set_adapter(task)
            path = cache / f"{task}-{seed}.pt"
            if not path.exists():
                cache.mkdir(parents=True, exist_ok=True)
                torch.save(self._fit(peft, task), path)
            peft.load_state_dict(torch.load(path, weights_only=True), strict=False)
        return peft

    def adapter(self, peft: Any, name: str) -> Lora:
        layers = {}
        for path in self._layers:
            x = peft.base_model.model.get_submodule(path)
            factors = (side[name].weight.detach() for side in (x.lora_B, x.lora_A))
            layers[path] = LowRank(*factors, x.scaling[name])
        return Lora(layers, name=name)

    @torch.no_grad()
    def accuracies(self, lora: Lora, scale: float, split: str, names: Sequence[str] = ()) -> Tensor:
        changes: Mapping[str, Tensor] = {name: x.dense() for name, x in lora.layers.items()}
        for name, layer in self._layers.items():
            layer.weight.copy_(self._weights[name] + scale * changes.get(name, 0))
        scores = []
        for task in names or self.names:
            x, mask, labels = self._data[task, split]
            logits = _encode(self._model, x, mask) @ self._heads[task].T
            scores.append((logits.argmax(1) == labels).float().mean())
        return torch.stack(scores)

    def _embed(self, texts: Sequence[str], length: int) -> tuple[Tensor, Tensor]:
        options = {"padding": True, "truncation": True, "add_special_tokens": False}
        tokens = self._tokenizer(list(texts), max_length=length, return_tensors="pt", **options)
        return self._model.embeddings.word_embeddings(tokens.input_ids), tokens.attention_mask

    def _fit(self, peft: Any, task: str) -> dict[str, Tensor]:
        weights = {name: x for name, x in peft.named_parameters() if f".{task}." in name}
        optimizer = torch.optim.AdamW(weights.values(), 2e-3)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.05, STEPS)
        x, mask, labels = self._data[task, "train"]
        for _ in range(STEPS):
            rows = torch.randint(len(labels), (BATCH,))
            logits = _encode(peft, x[rows], mask[rows]) @ self._heads[task].T
            cross_entropy(logits, labels[rows]).backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        return {name: x.detach() for name, x in weights.items()}
