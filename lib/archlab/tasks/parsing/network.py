"""A dependency parser: a biaffine head (Dozat and Manning, arXiv:1611.01734) over a choice of encoder."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from archlab.model.base_config import BaseConfig
from archlab.model.forward_pass import Mask
from archlab.model.parts import user_positions
from archlab.model.positions import matched_sinusoids
from archlab.model.transformer import Network, make_final_norm, make_stack
from archlab.tasks.parsing.recurrent import Recurrent

PADDING = -1
_LABEL_WIDTH = 48
_NEAR = 16  # arcs longer than this share one learned bias each way


class Parser(Network):
    """A word is the sum of its fields' embeddings, and position 0 is the root.

    Id f is field f's unknown value. In training, `field_dropout[f]` of that field's values become it.
    """

    field_dropout: Tensor

    def __init__(
        self,
        config: BaseConfig,
        n_ids: int,
        n_labels: int,
        field_dropout: list[float],
        encoder: str,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.token_shape, d = (len(field_dropout),), config.d_model
        self.register_buffer("field_dropout", torch.tensor(field_dropout), persistent=False)
        again = partial(Parser, config, n_ids, n_labels, field_dropout, encoder)
        with self.assembling(config, n_ids, seed, again):
            self.embedding = nn.Embedding(n_ids, d)
            learned = config.positions == "learned" and not config.own("positions")
            self.positions = nn.Embedding(config.max_seq_len, d) if learned else None
            self.placing = user_positions(config, "embed")
            self.dropout = nn.Dropout(config.dropout)
            self.stack = Recurrent(config) if encoder == "bilstm" else make_stack(config)
            self.norm = make_final_norm(config)
            self.roles = nn.Linear(
                d, 2 * d + 2 * _LABEL_WIDTH
            )  # as dependent and as head, for arcs and labels
            self.arc = nn.Linear(d, d)
            self.offset = nn.Embedding(2 * _NEAR + 2, 1)
            self.label = nn.Linear(_LABEL_WIDTH, n_labels * (_LABEL_WIDTH + 1))

    def features(self, ids: Tensor) -> Tensor:
        """[B, T, fields], with PADDING after each sentence's end -> [B, T, D]."""
        padding, ids, length = ids[..., 0] == PADDING, ids.clamp_min(0), ids.shape[1]
        if self.training:
            lost = torch.rand(ids.shape, device=ids.device) < self.field_dropout
            ids = torch.arange(ids.shape[2], device=ids.device).where(lost, ids)
        x = self.embedding(ids).sum(2)
        if self.positions is not None:  # words past the table share its last row
            x = x + self.positions(
                torch.arange(length, device=x.device).clamp_max(self.config.max_seq_len - 1)
            )
        elif self.config.positions == "sinusoidal" and not self.config.own("positions"):
            x = x + matched_sinusoids(x, self.config.init_std)
        self.forward_pass.begin(mask := Mask(padding=padding))
        return self.norm(self.stack(self.dropout(self.placing.embed(x) if self.placing else x), mask))

    def arcs(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Scores [B, dependent, head], and the words' vectors for `labels`."""
        d, places = self.config.d_model, torch.arange(ids.shape[1], device=ids.device)
        roles = self.dropout(F.gelu(self.roles(self.features(ids))))
        dependents, heads, for_labels = roles.split([d, d, 2 * _LABEL_WIDTH], -1)
        offsets = ((places - places[:, None]).clamp(-_NEAR, _NEAR) + _NEAR).masked_fill(
            places == 0, 2 * _NEAR + 1
        )
        scores = (self.arc(dependents) @ heads.mT).float() * d**-0.5 + self.offset(offsets)[..., 0]
        impossible = (ids[:, None, :, 0] == PADDING) | (places == places[:, None])
        return scores.masked_fill(impossible, -1e9), for_labels

    def labels(self, vectors: Tensor, heads: Tensor) -> Tensor:
        """Scores [B, T, labels] of the arc from each word to its given head [B, T]."""
        dependents, others = vectors.chunk(2, -1)
        chosen = F.pad(others.gather(1, heads[..., None].expand_as(others)), (0, 1), value=1.0)
        forms = self.label(dependents).unflatten(-1, (-1, _LABEL_WIDTH + 1))
        return (forms * chosen[..., None, :]).sum(-1).float() * _LABEL_WIDTH**-0.5

    def forward(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Arc scores, and label scores for each word's likeliest head."""
        scores, vectors = self.arcs(ids)
        return scores, self.labels(vectors, scores.argmax(-1))
