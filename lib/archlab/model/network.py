"""What every trainable network here shares: its seeded start, and its extra losses."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from archlab.model.base_config import BaseConfig
from archlab.model.parts import code, survey
from archlab.model.parts.copying import Shared
from archlab.model.parts.site import Site, Survey, building
from archlab.model.parts.slots import NETWORK_SLOTS
from archlab.model.parts.user_part import UserPart, user_parts
from archlab.model.stack import LentBlock
from archlab.seeding import seeded, stream


class Network(nn.Module):
    config: Any  # a `ModelConfig`, whose fields depend on the ideas that are there
    token_shape: tuple[int, ...] = ()  # of the ids that stand for one token

    @contextmanager
    def assembling(
        self, config: BaseConfig, vocab_size: int, seed: int, again: Callable[[], Any]
    ) -> Iterator[None]:
        """Make the layers inside this context. `again` builds another like it, to try a user's parts on."""
        self.config, self.vocab_size, self.survey, self.code = config, vocab_size, Survey(), Shared()
        if needed := config.user_parts(*NETWORK_SLOTS):
            self.survey = survey.surveyed(f"{type(self)} {vocab_size} {config.model_dump_json()}", again)
            # Code that counts its instances gets a copy for each model, so that every model counts from 0.
            fresh = survey.is_throwaway() or self.survey.changes_code
            self.code.update(code.load(needed, config.user_parts(), fresh))
        site = Site(config, self.code, vocab_size, seed, self.survey)
        self.forward_pass = site.forward_pass
        with building(site), seeded(seed, "init"):
            yield
        self.initialise(seed)

    def initialise(self, seed: int) -> None:
        # A stream for each name: two variants with one seed start alike wherever they are alike,
        # which is what makes their scores worth pairing.
        theirs = _made_by_users(self)
        for name, layer in self._named_as_in_the_control():
            if isinstance(layer, UserPart):
                layer.pair_with_control(name, seed)
            if layer in theirs:
                continue
            if isinstance(layer, nn.Linear | nn.Embedding):
                nn.init.normal_(layer.weight, std=self.config.init_std, generator=stream(seed, "init", name))
                if self.config.zero_init and name.endswith(".out"):
                    nn.init.zeros_(layer.weight)
            if isinstance(layer, nn.Linear) and layer.bias is not None:
                nn.init.zeros_(layer.bias)
        self.redraw(seed, 0)

    def _named_as_in_the_control(self) -> Iterator[tuple[str, nn.Module]]:
        actual, usual = "?", ""
        for name, layer in self.named_modules():
            if isinstance(layer, LentBlock):
                actual, usual = f"{name}.block", f"stack.blocks.{layer.index}"
            yield (usual + name.removeprefix(actual) if name.startswith(actual) else name), layer

    def redraw(self, seed: int, step: int) -> None:
        """Give each layer that has `redraw_for(seed, name, step)` its random buffers for this step."""
        layers: Any = self.named_modules()
        for name, layer in layers:
            if hasattr(type(layer), "redraw_for"):
                layer.redraw_for(seed, name, step)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """A stored run has a tied weight under one of its names, which here stands for them all."""
        named = list(self.named_parameters(remove_duplicate=False))
        given = {weight: state_dict[name] for name, weight in named if name in state_dict}
        tied = {name: given[weight] for name, weight in named if weight in given and name not in state_dict}
        # Only if strict: safetensors' `load_model` is not, and counts on those names being missing.
        return super().load_state_dict(
            {**state_dict, **tied} if strict and tied else state_dict, strict, assign
        )

    def rehearse(self, ids: Tensor) -> None:
        """Call every part that training would."""
        self(ids)


def _made_by_users(model: nn.Module) -> set[nn.Module]:
    return {module for part in user_parts(model) for _, module in part.theirs()}


@contextmanager
def auxiliary_losses(model: nn.Module) -> Iterator[list[Tensor]]:
    """A list that fills with the `auxiliary_loss` that each call of a layer leaves. Scoring ignores these."""
    found: list[Tensor] = []
    learns: dict[UserPart, bool] = {}  # a stack may run a part without gradients first, and then with them

    def take(layer: Any, *_: Any) -> None:
        if has_gradient := getattr(layer.auxiliary_loss, "requires_grad", False):
            found.append(layer.auxiliary_loss)
        if isinstance(layer, UserPart) and (has_gradient or layer.inert_loss):
            learns[layer] = learns.get(layer, False) or not layer.inert_loss

    leaving = [layer for layer in model.modules() if "auxiliary_loss" in vars(layer)]
    gathered = _made_by_users(model) if leaving else set()  # by the part that holds them
    with ExitStack() as hooks:
        for layer in leaving:
            if layer not in gathered:
                hooks.enter_context(layer.register_forward_hook(take))
        yield found
    for part in (part for part, it_does in learns.items() if not it_does):
        raise part.fault(
            "leaves an auxiliary_loss with no gradient, which would teach nothing (keep the tensor itself, "
            "make it outside no_grad, and checkpoint with use_reentrant=False),"
        )
