"""Direct feedback alignment (Nøkland, arXiv:1609.01596; Launay et al., arXiv:2006.12878), block by block."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from archlab.ideas.feedback import FeedbackTraining
from archlab.ideas.feedback.matrices import Feedback
from archlab.model.parts import auxiliary_losses, user_parts
from archlab.model.transformer import linear_cross_entropy
from archlab.seeding import replay_point
from archlab.training.loop import Batch, LearningRule

# Under pure feedback: each linear layer of a block, and the module at whose output its error arrives.
_LINEAR = {
    "attention.qkv": "attention.qkv",
    "attention.out": "attention.out",
    "feed_forward.up": "feed_forward.activation",
    "feed_forward.out": "feed_forward.out",
}


class Blockwise(LearningRule):
    """Keeps only each block's input, then runs the blocks again one at a time, each with its own error.

    Stage 0 is the embedding. The top stages get their true errors and the rest get feedback, or nothing.
    Checkpointed backprop is the case in which all get true errors.
    """

    settings: FeedbackTraining

    def __init__(self, model: Any, settings: FeedbackTraining) -> None:
        super().__init__(settings)
        for part in user_parts(model):
            if "shared" in part.asks:
                raise part.fault("asks for `shared`, which this learning rule cannot carry between blocks,")
        self._names = ["embedding", *(f"blocks.{index}" for index in range(settings.n_layers))]
        checkpointed = settings.learning_rule == "checkpointed"
        self._first_exact = 0 if checkpointed else len(self._names) - settings.backprop_blocks
        self._pure, self._silent = settings.learning_rule == "pure", settings.feedback == "none"
        widths = dict.fromkeys(
            self._names[int(settings.join_embedding) : self._first_exact], settings.d_model
        )
        if self._pure:
            widths = {"embedding": settings.d_model} | {
                f"{name}.{layer}": block.get_submodule(layer).out_features
                for name, block in zip(self._names[1 : self._first_exact], model.stack.blocks, strict=False)
                for layer in _LINEAR
            }
        self._feedback = Feedback(widths, model.vocab_size, settings)
        self.matrices = self._feedback.matrices

    def backward(self, model: Any, batch: Batch, divisor: float = 1, step: int | None = None) -> Tensor:
        (ids, targets), settings = batch, self.settings
        stages = [model.embed, *model.stack.blocks]
        inputs, replays = [ids], []
        with torch.no_grad(), self._computing():
            for stage in stages:
                replays.append(replay_point(ids.device))
                inputs.append(stage(inputs[-1]))
        top = inputs.pop().requires_grad_()
        with self._computing():
            features = model.norm(top)
            loss = (
                linear_cross_entropy(features.flatten(0, 1), model.head.weight, targets.flatten()) / divisor
            )
        loss.backward()
        delta: Any = top.grad
        true_error = delta
        refit = settings.feedback == "fitted" and step is not None and step % settings.refit_every == 0
        first_exact = 0 if refit else self._first_exact
        error = self._feedback.errors(delta)
        if settings.feedback_source == "logits" and self.matrices:
            with torch.no_grad(), self._computing():
                error = self._feedback.errors_from_logits(features, model.head.weight, targets, divisor)
        del features, top
        # These take their error from the stage above them.
        chained = {*range(first_exact, len(stages))} | ({0} if settings.join_embedding else set())
        for index in reversed(range(first_exact if self._silent else 0, len(stages))):
            name, exact, x = self._names[index], index in chained, inputs.pop()
            if refit and name in self.matrices:
                self._feedback.fit(name, delta, true_error)
            x.requires_grad_(index - 1 in chained)
            apart = self._pure and index and not exact
            with (
                replays[index](),  # the same dropout as the first time
                _cut_after_each_layer(model.stack.blocks[index - 1]) if apart else nullcontext() as outputs,
                auxiliary_losses(model) as extras,
                self._computing(),
            ):
                output = stages[index](x)
            if extras:
                self._sum(extras, divisor).backward(retain_graph=True)
            if outputs:
                for layer in list(outputs):  # each is freed as it is used, since memory is the rule's point
                    output = outputs.pop(layer)
                    output.backward(error(f"{name}.{layer}").to(output.dtype))
                del output
            else:
                output.backward(true_error if exact else error(name).to(output.dtype))
                true_error = x.grad
        return loss.detach()


@contextmanager
def _cut_after_each_layer(block: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Collect each linear layer's output and pass on a detached one, so no error can cross a layer."""
    outputs: dict[str, Tensor] = {}

    def cut(layer: str, module: nn.Module, given: Any, output: Tensor) -> Tensor:
        outputs[layer] = output
        return output.detach()

    hooks = [
        block.get_submodule(at).register_forward_hook(partial(cut, layer)) for layer, at in _LINEAR.items()
    ]
    try:
        yield outputs
    finally:
        for hook in hooks:
            hook.remove()
