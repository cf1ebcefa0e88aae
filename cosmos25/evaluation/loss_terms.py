"""A trainer's loss as named terms, for training and for the held-out loss alike."""

from torch import Tensor, nn

from cosmos25.data.cache.reader import Batch
from cosmos25.errors import InputError
from cosmos25.model.outcome_head import HEAD

Loss = Tensor | dict[str, Tensor]  # one value for each clip, or named terms of that shape


def loss_terms(model: nn.Module, loss: Loss, batch: Batch) -> dict[str, Tensor]:
    """The total as "loss", and any terms as "loss/NAME". A model that predicts a state or a reward adds those terms."""
    transformer = getattr(model, "module", model)  # under DDP, `model` is a wrapper
    if head := getattr(transformer, HEAD, None):
        loss = head.add_terms(loss, batch)
    named = {"loss": loss} if isinstance(loss, Tensor) else loss
    if any(term.ndim != 1 for term in named.values()):
        raise InputError(f"each term of the loss must have one value for each clip: check {list(named)}")
    if isinstance(loss, Tensor):
        return named
    first, *others = loss.values()
    return {"loss": sum(others, first)} | {f"loss/{name}": term for name, term in loss.items()}
