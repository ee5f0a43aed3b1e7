import torch
import torch.nn.functional as F
from torch import Tensor, nn

from archlab.errors import ArchlabError
from archlab.models.attention.layer import Attention
from archlab.models.attention.masks import Mask
from archlab.models.cache import Cache
from archlab.models.config import ModelConfig
from archlab.models.depth.shared import make_final_norm, make_stack
from archlab.models.network import Network
from archlab.models.positions import matched_sinusoids
from archlab.seeding import seeded


class LanguageModel(Network):
    """Token embedding, positions, a stack of blocks, a final norm and an output head."""

    def __init__(self, config: ModelConfig, vocab_size: int, seed: int = 0) -> None:
        super().__init__()
        self.config, self.vocab_size = config, vocab_size
        with seeded(seed, "init"):
            self.embedding = nn.Embedding(vocab_size, config.d_model)
            learned = config.positions == "learned"
            self.positions = nn.Embedding(config.max_seq_len, config.d_model) if learned else None
            self.dropout = nn.Dropout(config.dropout)
            self.stack = make_stack(config)
            self.norm = make_final_norm(config)
            self.head = nn.Linear(config.d_model, vocab_size, bias=False)
        self.initialise(seed)
        if config.tie_embeddings:
            self.head.weight = self.embedding.weight

    @property
    def can_cache(self) -> bool:
        """Whether earlier positions' work can be reused: they must not depend on later tokens."""
        kernels = [layer.kernel for layer in self.modules() if isinstance(layer, Attention)]
        return (
            self.config.causal
            and not self.config.layer
            and all(hasattr(kernel, "step") for kernel in kernels)
        )

    def embed(self, ids: Tensor, start: int = 0) -> Tensor:
        """[B, T] -> [B, T, D]."""
        if ids.ndim != 2:
            raise ArchlabError(f"token ids must be [batch, length], not {list(ids.shape)}")
        x, stop = self.embedding(ids), start + ids.shape[1]
        if self.positions is not None:
            if stop > self.config.max_seq_len:
                raise ArchlabError(
                    f"{stop} tokens do not fit the max_seq_len={self.config.max_seq_len} learned positions"
                )
            x = x + self.positions.weight[start:stop]
        elif self.config.positions == "sinusoidal":
            x = x + matched_sinusoids(x, self.config.init_std, start)
        return self.dropout(x)

    def features(
        self,
        ids: Tensor,
        *,
        mask: Tensor | None = None,
        padding_mask: Tensor | None = None,
        cache: Cache | None = None,
    ) -> Tensor:
        """[B, T] -> [B, T, D], the head's input. Masks are True = hidden, on top of the causal one."""
        x = self.embed(ids, cache.length if cache else 0)
        x = self.stack(x, Mask(self.config.causal, padding_mask, mask), cache)
        if cache:
            cache.advance(ids.shape[1])
        return self.norm(x)

    def forward(
        self, ids: Tensor, *, mask: Tensor | None = None, padding_mask: Tensor | None = None
    ) -> Tensor:
        """[B, T] -> logits [B, T, V]."""
        return self.head(self.features(ids, mask=mask, padding_mask=padding_mask))

    def loss(self, ids: Tensor, targets: Tensor) -> Tensor:
        """Mean cross-entropy in nats, in one call so that the fast path need not hold all the logits."""
        features = self.features(ids).flatten(0, 1)
        return F.linear_cross_entropy(features, self.head.weight, targets.flatten().to(torch.long))
