"""Refusing a model from its small files or its header, before its weights are downloaded."""

from __future__ import annotations

import os

from cancho_gpu.diagnostics import Refusal
from cancho_gpu.engine.checkpoint_text import CheckpointText
from cancho_gpu.formats.checkpoint import Checkpoint
from cancho_gpu.formats.matrices import own_type
from cancho_gpu.ir.targets import require_math_tier
from cancho_gpu.models import network_for, tensors_of
from cancho_gpu.models.network import Network
from cancho_gpu.models.pooling import pooling_model_for

_KINDS = {"generate": "a language model", "embed": "an embedding model", "rerank": "a reranker"}


def require_model_tier(math: str) -> None:
    require_math_tier(math)
    if math == "strict":
        message = "a model has no `strict` math, since each device has its own kernels for it"
        raise Refusal("usage", message, notes=["help: `exact` gives one device the same bits"])


def wrong_task(origin: str, task: str, wanted: str) -> Refusal:
    """The refusal for a model that does `task`, and is asked to do another."""
    message = f"{origin} is {_KINDS[task]}, and cannot {wanted}; that needs {_KINDS[wanted]}"
    note = f"help: this one is for `cancho-gpu {task}`, or in Python `Model.{task}`"
    return Refusal("task", message, notes=[note])


def language_model(checkpoint: Checkpoint) -> Network:
    """The network of a checkpoint that can generate."""
    if (model := pooling_model_for(checkpoint)) and not model.generates:
        raise wrong_task(checkpoint.origin, model.task, "generate")
    return network_for(checkpoint)


def vet(
    checkpoint: Checkpoint,
    chat_template: str | os.PathLike[str] | None = None,
    *,
    for_chat: bool = False,
) -> CheckpointText:
    """Refuses a model that could not generate, as far as that shows without reading a weight."""
    text = CheckpointText(checkpoint, chat_template, language_model(checkpoint).stop_tokens)
    if checkpoint.metadata is not None:
        tensors = tensors_of(checkpoint)
        for name, tensor in checkpoint.tensors().items():
            if tensors.names.ours(name):
                own_type(tensor, checkpoint.origin)
    text.require_usable(for_chat=for_chat)
    return text
