"""The settings that shape a plain transformer. `ModelConfig` adds those of the ideas."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, ValidationInfo, model_validator

from archlab.model.slots import SLOTS
from archlab.options import Options
from archlab.plugins import filling, ideas

# The built-in choices that an entry of `layers` can make, beside a user's parts.
BY_LAYER = ("attention", "feed_forward", "activation", "norm", "positions")


class Part(Options):
    """A user's part, as a run records it."""

    slot: str
    layer: int | None = None  # its place in the pattern of `layers`; None is every layer
    name: str
    code: str  # its fingerprint
    options: dict[str, Any]
    masked: bool  # a mixer or block that takes a mask
    positioned: bool = False  # a mixer or block that applies the recipe's positions
    needs: list[str] | None = None  # the settings of training that it asks for

    same_as: dict[str, Any] | None = (
        None  # the options as its id has them, if they spell a 2 or a 2.0 otherwise
    )

    def reuses(self, other: "Part") -> bool:
        """Whether it may hold another part: `archlab.Attention` and `FeedForward` fill their own slots."""
        return other.slot in ("activation", "final_norm") or (
            self.positioned and other.slot in ("kernel", "heads")
        )


class BaseConfig(Options):
    """Defaults are those of `classic`. They are part of run identity and must never change."""

    OPEN_CHOICES: ClassVar[tuple[str, ...]] = ("attention", "feed_forward")  # ideas may add values

    d_model: int = Field(128, ge=1, description="Width of the residual stream.")
    n_heads: int = Field(4, ge=1, description="Attention heads; must divide d_model.")
    n_layers: int = Field(4, ge=1, le=1024, description="Blocks.")
    d_ff: int | None = Field(None, ge=1, description="Feed-forward width; 4 * d_model if unset.")
    max_seq_len: int = Field(64, ge=1, description="Context length, and the length trained on.")
    dropout: float = Field(0.0, ge=0, lt=1, description="On the embedding and each branch's output.")
    attention_dropout: float = Field(0.0, ge=0, lt=1, description="On the attention weights.")
    norm: Literal["rms", "layer"] = Field("rms", description="RMSNorm or LayerNorm.")
    norm_position: Literal["pre", "post"] = Field("pre", description="Before a branch or after its sum.")
    positions: Literal["learned", "sinusoidal", "rotary", "none"] = Field(
        "learned", description="How order is encoded."
    )
    rotary_base: float = Field(10000.0, ge=1, description="About the longest rotary wavelength, over 2π.")
    embed_previous: int = Field(
        0, ge=0, le=64, description="Earlier tokens mixed into each token's embedding."
    )
    activation: Literal["gelu", "gelu_tanh", "relu", "relu2"] = Field(
        "gelu", description="gelu_tanh is GPT-2's approximation; relu2 is ReLU squared."
    )
    bias: bool = Field(True, description="Biases in the blocks' linear layers and in LayerNorm.")
    attention_bias: bool = Field(True, description="Off drops attention's biases alone.")
    ff_bias: bool = Field(True, description="Off drops the feed-forward's biases alone.")
    tie_embeddings: bool = Field(True, description="The output head shares the token embedding.")
    qk_norm: bool = Field(False, description="RMS-normalise each head's queries and keys.")
    qk_bound: float | None = Field(None, gt=0, description="Keep the RMS of each query and key under this.")
    zero_init: bool = Field(False, description="Start each branch's output projection at zero.")
    init_std: float = Field(0.02, gt=0, description="Standard deviation of the initial weights.")
    causal: bool = Field(True, description="Hide the future. Switch off only to study a leak.")
    attention: str = Field("softmax", description="The kernel: how queries and keys weigh the values.")
    feed_forward: str = Field("mlp", description="The second branch of each block.")
    parts: list[Part] = Field([], description="Your parts, as a run records them.")
    layers: list[dict[str, str]] | None = Field(
        None, description="Parts that repeat over the depth, as a JSON list of {slot: choice}."
    )

    @property
    def head_dim(self) -> int:
        return self.d_model // self.n_heads

    @property
    def ff_width(self) -> int:
        return self.d_ff or 4 * self.d_model

    @property
    def built_in_positions(self) -> str:
        """`positions`, unless a user's take their place."""
        return "none" if self.own("positions") else self.positions

    def own(self, slot: str) -> Part | None:
        """The user's part that fills a slot, `layers` apart."""
        return next((part for part in self.parts if part.slot == slot and part.layer is None), None)

    def user_parts(self, *slots: str) -> list[Part]:
        """Those in these slots, or in any, `layers` included."""
        return [part for part in self.parts if not slots or part.slot in slots]

    def at_layer(self, index: int) -> Self:
        """The settings of one block, with its entry of `layers` laid over the rest."""
        if not self.layers:
            return self
        named = self.layers[place := index % len(self.layers)]
        own = [part.model_copy(update={"layer": None}) for part in self.parts if part.layer == place]
        gone = {*named, *(part.slot for part in own)}
        gone |= {"kernel", "mixer"} if gone & {"attention", "kernel", "mixer"} else set()
        kept = [part for part in self.parts if part.layer is None and part.slot not in gone]
        return self.model_copy(update=named | {"parts": kept + own, "layers": None})

    def each_layer(self) -> list[Self]:
        """The settings of each kind of block that the model has."""
        return [self.at_layer(index) for index in range(min(len(self.layers or [{}]), self.n_layers))]

    def spelt_out(self) -> set[str]:
        """The settings that are given the very value that they would take if unset."""
        return {"d_ff"} if self.d_ff == 4 * self.d_model else set()

    def block_weights(self) -> int:
        """About how many weights all the blocks have, without building them."""
        return self.n_layers * (4 * self.d_model**2 + 2 * self.d_model * self.ff_width)

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.d_model % self.n_heads:
            raise ValueError(f"d_model={self.d_model} is not divisible by n_heads={self.n_heads}")
        if self.built_in_positions == "rotary" and self.head_dim % 2:
            raise ValueError(
                f"rotary positions turn pairs of features, so d_model / n_heads must be even, "
                f"not {self.head_dim}"
            )
        return self

    @model_validator(mode="after")
    def _layers_fit(self) -> Self:
        for entry in self.layers or ():
            if entry.get("positions") in ("learned", "sinusoidal"):
                raise ValueError("one layer's positions can be 'rotary', 'none' or your own")
        if self.layers and self.own("model"):
            raise ValueError("a whole model of your own builds its own layers, so it takes no `layers`")
        if self.embed_previous and self.own("model"):
            raise ValueError(
                "a whole model of your own embeds its own tokens, so it takes no `embed_previous`"
            )
        for layer in self.each_layer() if self.layers else ():
            self.model_validate(layer.model_dump(), context="one layer")
        return self

    @model_validator(mode="after")
    def _parts_fit(self, info: ValidationInfo) -> Self:
        whole = self.own("mixer") or self.own("block")
        for part in () if self.layers else self.user_parts():
            if inner := [x for x in self.user_parts(*SLOTS[part.slot].replaces, "") if not part.reuses(x)]:
                raise ValueError(
                    f"the {part.slot} {part.name} replaces all that holds the {inner[0].slot} "
                    f"{inner[0].name}, so give one of them, not both"
                )
            if part.slot in ("kernel", "mixer") and self.attention != "softmax":
                raise ValueError(
                    f"{part.name} takes the place of the kernel, so there is no attention={self.attention!r}"
                )
            for slot in (part.slot, *SLOTS[part.slot].replaces):
                if SLOTS[slot].in_network and (found := filling(slot, self)):
                    clash = ideas()[found[0]].fills[slot].clash
                    raise ValueError(clash.format(idea=found[0], slot=slot, own=part.slot, name=part.name))
        for part in self.user_parts("kernel", "mixer", "block"):
            if self.attention_dropout and not part.positioned:
                raise ValueError(f"attention_dropout cannot reach inside {part.name}; drop its weights there")
            if part.slot != "kernel" and not (self.causal or part.masked):
                raise ValueError(
                    f"{part.name} cannot be told to read ahead; give its forward a `mask` argument"
                )
        unfit = {"rotary positions": self.built_in_positions == "rotary"}
        unfit |= {"qk_norm": self.qk_norm, "qk_bound": bool(self.qk_bound)}
        if whole and not whole.positioned and any(unfit.values()) and not info.context:
            raise ValueError(
                f"{max(unfit, key=unfit.__getitem__)} would act on attention's queries and keys, which the "
                f"{whole.slot} {whole.name} replaces; ask for `rotate` in its forward, "
                "or write a kernel instead"
            )
        return self
