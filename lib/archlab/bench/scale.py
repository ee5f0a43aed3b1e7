"""How much work each benchmark does."""

from dataclasses import dataclass
from typing import Any

# nanoGPT's CPU recipe (github.com/karpathy/nanoGPT) as changes to `classic`.
NANOGPT: dict[str, Any] = {"norm": "layer", "bias": False, "lr": 1e-3, "steps": 2000}
BY_WORD: dict[str, Any] = {"tokenizer": "word", "n_layers": 2, "batch_size": 16, "max_seq_len": 128}


@dataclass(frozen=True)
class Scale:
    characters: str  # the corpus that is read by character
    words: str  # and by word
    share: float  # of each benchmark's full step count
    seeds: int

    @staticmethod
    def of(profile: str) -> "Scale":
        if profile == "reference":
            return Scale("tinyshakespeare", "wikitext-2", 1.0, 3)
        return Scale("embedded", "embedded", 0.05, 1)

    def steps(self, full: int) -> int:
        return max(4, round(full * self.share))
