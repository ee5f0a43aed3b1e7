from torch import nn

from archlab.models.config import ModelConfig

EPS = 1e-5


def make_norm(config: ModelConfig) -> nn.Module:
    if config.norm == "rms":
        return nn.RMSNorm(config.d_model, eps=EPS)
    return nn.LayerNorm(config.d_model, eps=EPS, bias=config.bias)
