"""From a model's name to an engine on a device."""

from __future__ import annotations

import functools
import os
import sys
import warnings
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from cancho_gpu.diagnostics import Refusal
from cancho_gpu.engine.cache.manager import SequenceCache
from cancho_gpu.engine.checkpoint_text import CheckpointText
from cancho_gpu.engine.engine import Engine
from cancho_gpu.engine.executor import Executor
from cancho_gpu.engine.host_memory import refusing_exhaustion, require_room
from cancho_gpu.engine.options import ChatOptions, Options
from cancho_gpu.engine.request import Request
from cancho_gpu.engine.request_builder import RequestBuilder
from cancho_gpu.engine.runner import ModelRunner
from cancho_gpu.engine.scheduler import MAX_SEQUENCES
from cancho_gpu.engine.speculation.drafters import Drafter, HeadDrafter, ModelDrafter, NgramDrafter
from cancho_gpu.engine.speculation.policy import Speculation
from cancho_gpu.engine.split.placement import SHARE_OF_FREE_MEMORY, DeviceMap
from cancho_gpu.engine.split.runner import SplitRunner
from cancho_gpu.engine.split.shares import DeviceShare, open_shares
from cancho_gpu.engine.vetting import language_model, require_model_tier, vet
from cancho_gpu.formats.checkpoint import Checkpoint
from cancho_gpu.formats.files import watching_files
from cancho_gpu.formats.sources.adapters import locate_adapter
from cancho_gpu.formats.sources.locate import locate
from cancho_gpu.ir.types import HostArray
from cancho_gpu.models import tensors_of, updates_of
from cancho_gpu.models.draft_head import DraftHead, has_draft_head
from cancho_gpu.models.network import Network
from cancho_gpu.models.step import CACHE_TYPES, PAGE_SIZE
from cancho_gpu.models.weights import Weights
from cancho_gpu.runtime.devices.device import Device
from cancho_gpu.runtime.devices.names import names_a_split
from cancho_gpu.runtime.devices.registry import open_device
from cancho_gpu.text.messages import Message
from cancho_gpu.text.replies import Delta
from cancho_gpu.text.sampling import Sampler, require_count

ModelName = str | os.PathLike[str]

_SPECS = ("auto", "head", "ngram", "off")
_SOFT_LIMIT_BYTES = 512 << 20  # how far a cache with no budget given grows just to keep prefixes


@dataclass(frozen=True)
class LoadOptions:
    """The arguments of `Model.load`, and the server's limit on a batch."""

    device: str | None = None  # None is the best one here, and a list of them splits the model
    math: str = "fast"
    threads: int | None = None
    chat_template: str | os.PathLike[str] | None = None
    spec: str | None = None  # the kind of speculative decoding
    draft: ModelName | None = None  # a small model to draft with
    deterministic: bool = False
    cache_bytes: int | None = None
    context: int | None = None  # a shorter one than the model's
    max_sequences: int = MAX_SEQUENCES
    for_chat: bool = False  # so a model with no chat template is not worth downloading
    lora: ModelName | Sequence[ModelName] | None = None
    cache_type: str = "auto"  # of the KV cache, a draft model's too
    host_sampler: type[Sampler] | None = None  # to sample with, in place of the device's own

    @property
    def adapters(self) -> list[ModelName]:
        given = [] if self.lora is None else self.lora
        names: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
        if not all(isinstance(name, str | os.PathLike) for name in names):
            raise Refusal("usage", f"lora must be a path or a list of them, not {self.lora!r:.40}")
        return names

    def __post_init__(self) -> None:
        require_model_tier(self.math)
        if self.spec not in (None, *_SPECS):
            message = f"spec must be one of {', '.join(_SPECS)}, not {self.spec!r:.40}"
            raise Refusal("usage", message)
        if self.cache_type not in CACHE_TYPES:
            message = f"cache_type must be {' or '.join(CACHE_TYPES)}, not {self.cache_type!r:.40}"
            raise Refusal("usage", message)
        if self.draft is not None and self.spec not in (None, "auto"):
            raise Refusal("usage", f"a draft model cannot go with the spec `{self.spec}`")
        for name in ("cache_bytes", "context"):
            require_count(name, getattr(self, name) or 0)


class LoadedModel:
    """A model on a device, with its engine and its tokenizer.

    The server, the commands and the benchmarks use this. `Model` wraps it for the public.
    """

    def __init__(
        self,
        runner: ModelRunner,
        text: CheckpointText,
        drafter: Drafter | None = None,
        weight_bytes: int = 0,
    ) -> None:
        self.runner = runner
        self.text = text
        self.weight_bytes = weight_bytes  # with those of its draft model
        self.device = runner.executor.device
        self.device_names = ",".join(device.name for device in runner.devices)
        self.math = runner.executor.math
        self.engine = Engine(runner, Speculation(runner, drafter) if drafter else None)
        network, cache_tokens = runner.network, runner.cache.pages.limit * PAGE_SIZE
        self.request_builder = RequestBuilder(
            text, network.vocab_size, network.max_context, cache_tokens
        )

    @property
    def summary(self) -> str:
        """A line that says where and how the model runs."""
        devices = (f"{device.name} ({device.description})" for device in self.runner.devices)
        facts = [" and ".join(devices), f"{self.math} math"]
        if (cache_type := self.runner.network.cache_type) != "auto":
            facts.append(f"{cache_type} cache")
        if count := len(self.runner.executor.tuned_kernels):
            facts.append("1 tuned kernel" if count == 1 else f"{count} tuned kernels")
        if speculation := self.engine.speculation:
            facts.append(f"{speculation.drafter.name} drafts")
        return ", ".join(facts)

    def logits(self, token_ids: Iterable[int]) -> HostArray:
        """f32[len, vocab_size]: the logits after each token, from an empty context."""
        ids = self.request_builder.checked_ids(token_ids)
        cache = SequenceCache()
        try:
            return self.runner.prefill(cache, ids, len(ids))
        finally:
            self.runner.release(cache)

    def completion_request(self, prompt: str, options: Options) -> Request:
        return self.request_builder.completion(self.request_builder.encode_prompt(prompt), options)

    def chat_request(self, messages: Sequence[Message], options: ChatOptions) -> Request:
        return self.request_builder.chat(
            self.request_builder.encode_chat(messages, options), options
        )

    def stream_text(self, request: Request) -> Generator[str]:
        """Runs a request, and yields its text. Closing the generator cancels it."""
        with closing(self.engine.stream(request)) as outputs:
            yield from (output.text for output in outputs if output.text)

    def stream_deltas(self, request: Request) -> Generator[Delta]:
        """Runs a chat's request, and yields its reasoning, its text and its tool calls."""
        with closing(self.engine.stream(request)) as outputs:
            for output in outputs:
                yield from output.deltas or ()


def load_model(
    name: ModelName | Checkpoint, options: LoadOptions, *, pools: bool = False
) -> LoadedModel:
    """Loads a path, an Ollama name or a Hugging Face id. With `pools`, a pooler may share it."""
    with watching_files(), refusing_exhaustion(name):
        device, shares = open_devices(options)
        return _load_onto(device, name, options, pools=pools, shares=shares)


def open_devices(options: LoadOptions) -> tuple[Device, list[DeviceShare]]:
    """The device of a model's first part; and if it is to be split, each device's share."""
    if options.device and names_a_split(options.device):
        shares = open_shares(options.device, options.threads)
        return shares[0].device, shares
    return open_device(options.device, options.threads), []


def _load_onto(
    device: Device,
    name: ModelName | Checkpoint,
    options: LoadOptions,
    *,
    is_draft: bool = False,
    pools: bool = False,
    shares: Sequence[DeviceShare] = (),
) -> LoadedModel:
    """Loads a model onto `device`, or with `shares` onto those, of which that is the first."""
    check = functools.partial(vet, chat_template=options.chat_template, for_chat=options.for_chat)
    adapters = [locate_adapter(adapter) for adapter in options.adapters]
    checkpoint = name if isinstance(name, Checkpoint) else locate(name, check_config=check)
    network = language_model(checkpoint)
    network.cache_type, network.keeps_hidden_states = options.cache_type, pools
    text = CheckpointText(checkpoint, options.chat_template, network.stop_tokens)
    for notice in () if is_draft else (*network.notices, *text.notices()):
        warnings.warn(notice, stacklevel=4)
    tensors = tensors_of(checkpoint)
    if not shares:
        require_room(device, tensors.size, checkpoint.origin)
    updates = updates_of(checkpoint, network, tensors, adapters)
    if options.context is not None:
        network.set_context(options.context)
    draft_model = head = None
    if options.draft is not None:
        draft_options = LoadOptions(math=options.math, cache_type=options.cache_type)
        draft_model = _load_onto(device, options.draft, draft_options, is_draft=True)
        _require_same_tokens(text, draft_model.text, options.draft)
    elif options.spec in ("auto", "head") and has_draft_head(network, tensors):
        head = DraftHead(network)
    elif options.spec == "head":
        notes = ["help: use the spec `ngram`, or a draft model"]
        raise Refusal("unsupported", f"{checkpoint.origin} has no draft head", notes=notes)
    drafter: Drafter | None = None if options.spec in (None, "off") else NgramDrafter()
    placement = layers = experts = None
    if shares:
        draft = (draft_model.runner.network, draft_model.weight_bytes) if draft_model else None
        placement = DeviceMap(
            shares, network, tensors, options.math,
            context=options.context, cache_bytes=options.cache_bytes, draft=draft,
        )  # fmt: skip
        print(placement.report(), file=sys.stderr)
        layers, experts = placement.layers, placement.experts
    # Kernels compile while the weights are copied.
    with Weights(tensors, device, updates, is_split=bool(shares)) as weights:
        network.load(weights, layers, experts)
        updates.require_all_used()
        runner = _runner_for(network, device, placement, options, will_sample=not is_draft)
        if head:
            head.load_beside_main(weights)
            drafter = HeadDrafter(head, runner)
    weight_bytes = tensors.size + (draft_model.weight_bytes if draft_model else 0)
    if options.cache_bytes is None and placement:
        draft_page_bytes = draft_model.runner.cache.page_bytes if draft_model else 0
        budget = placement.set_budget(
            runner.cache, draft_page_bytes, _SOFT_LIMIT_BYTES, options.max_sequences
        )
    elif options.cache_bytes is None:
        budget = _default_budget(runner, draft_model, weight_bytes)
        runner.cache.set_budget(budget, _SOFT_LIMIT_BYTES, options.max_sequences)
    else:
        budget = options.cache_bytes
        runner.cache.set_budget(budget, budget, options.max_sequences)
    if draft_model:
        affordable = budget // max(1, runner.cache.page_bytes)
        draft_model.runner.cache.pages.limit = min(runner.cache.pages.limit, affordable)
        drafter = ModelDrafter(draft_model.runner)
    model = LoadedModel(runner, text, drafter, weight_bytes)
    model.request_builder.host_sampler = options.host_sampler
    return model


def _runner_for(
    network: Network,
    device: Device,
    placement: DeviceMap | None,
    options: LoadOptions,
    *,
    will_sample: bool,
) -> ModelRunner:
    if placement and len(placement.devices) > 1:
        return SplitRunner(network, placement, options.math, deterministic=options.deterministic)
    executor = Executor(device, options.math)
    return ModelRunner(
        network, executor, deterministic=options.deterministic, will_sample=will_sample
    )


def _default_budget(runner: ModelRunner, draft_model: LoadedModel | None, weight_bytes: int) -> int:
    """The bytes that a model's cache may have, of those that are free once its weights are in."""
    device = runner.executor.device
    free_bytes = device.native.free_bytes()
    if free_bytes is None:
        free_bytes = device.memory_bytes - weight_bytes
    budget = int(SHARE_OF_FREE_MEMORY * free_bytes)
    if draft_model and (draft_page_bytes := draft_model.runner.cache.page_bytes):
        page_bytes = runner.cache.page_bytes  # the draft model gets as many pages of its own
        budget = budget * page_bytes // (page_bytes + draft_page_bytes)
    return budget


def _require_same_tokens(text: CheckpointText, draft: CheckpointText, name: ModelName) -> None:
    """Refuses a draft model whose ids mean other tokens. Either may have more, or padding."""
    ours, theirs = text.tokenizer._tokens_by_id(), draft.tokenizer._tokens_by_id()
    for token_id in sorted(ours.keys() & theirs.keys()):
        expected, found = ours[token_id], theirs[token_id]
        if found != expected and "[PAD" not in found and "[PAD" not in expected:
            message = (
                f"the draft model {name} has another tokenizer: its token {token_id} is"
                f" {found!r}, and the model's is {expected!r}"
            )
            raise Refusal("tokenizer", message)
