from torch import nn

from archlab.model.base_config import BaseConfig
from archlab.model.parts.adapters import InLayer, fill

EPS = 1e-5


def _usual_norm(config: BaseConfig) -> nn.Module:
    if config.norm == "rms":
        return nn.RMSNorm(config.d_model, eps=EPS)
    return nn.LayerNorm(config.d_model, eps=EPS, bias=config.bias)


def make_norm(config: BaseConfig) -> nn.Module:
    return fill("norm", config, InLayer, _usual_norm)


def make_final_norm(config: BaseConfig) -> nn.Module:
    return fill("final_norm", config, InLayer, make_norm)
