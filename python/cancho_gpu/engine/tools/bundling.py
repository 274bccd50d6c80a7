"""Writes a model's steps to a bundle, where `csrc/bundle/model.cpp` stands in for `ModelRunner`."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from cancho_gpu.engine.cache.windows import STEP_PAGES, window_pages
from cancho_gpu.engine.vetting import language_model, require_model_tier
from cancho_gpu.formats.files import watching_files
from cancho_gpu.formats.sources.locate import locate
from cancho_gpu.ir.index import IndexLike, Var
from cancho_gpu.models import tensors_of, updates_of
from cancho_gpu.models.library import KernelLibrary, step_sizes
from cancho_gpu.models.network import Network
from cancho_gpu.models.step import PAGE_SIZE, SIZES, StepBuffers
from cancho_gpu.models.sublayer import Cache
from cancho_gpu.models.weights import Weights
from cancho_gpu.runtime.bundles.writer import Bundle
from cancho_gpu.runtime.plans import PlanSpec

# How bundles spell a step's buffers and sizes, in the order that they store them. It is part of
# the format. A bundle never rolls back, so it has no checkpoints and no tentative tokens.
_STORED_NAMES = {
    "roles": {
        "token_ids": "ids",
        "positions": "positions",
        "slot_mapping": "slots",
        "logit_rows": "wanted",
        "argmax_ids": "best",
        "block_starts": "starts",
        "block_past_lens": "pasts",
        "block_seq_ids": "owners",
        "query_starts": "runs",
        "context_lens": "lengths",
        "state_slots": "seats",
        "page_tables": "tables",
        "keys": "keys",
        "values": "values",
        "recurrent_states": "states",
        "conv_states": "tails",
        "logits": "logits",
    },
    "sizes": {
        "tokens": "tokens",
        "outputs": "outputs",
        "blocks": "blocks",
        "sequences": "sequences",
        "table_width": "width",
        "pages": "pages",
        "state_capacity": "capacity",
    },
}


def add_model(bundle: Bundle, model: str, cache_type: str = "auto") -> None:
    """Adds a model's weights, the roles of its buffers, and a plan for each size of step."""
    require_model_tier(bundle.math)
    device = bundle.device
    with watching_files():
        checkpoint = locate(model, check_config=language_model)
        network = language_model(checkpoint)
        network.cache_type = cache_type
        tensors = tensors_of(checkpoint)
        updates = updates_of(checkpoint, network, tensors, ())
        with Weights(tensors, device, updates) as weights:
            network.load(weights)
            updates.require_all_used()
    buffers = StepBuffers.allocate(device, bundle.math, cache_type)
    # The format has one size of page for keys and values. Values leave the end of theirs unused.
    page_length = max(network.page_lengths(Cache.FULL))
    bundle.add(
        "model",
        network.vocab_size,
        min(network.max_context, 2**31 - 1),
        PAGE_SIZE,
        page_length * buffers.keys.dtype.size,
        network.recurrent_state_size * buffers.recurrent_states.dtype.size,
        network.conv_state_size * buffers.conv_states.dtype.size,
    )
    for name, stored in _STORED_NAMES["roles"].items():
        bundle.add("role", stored, bundle.number(getattr(buffers, name)))
    ring_pages = _make_ring(network, buffers) if network.window else 0
    for step_tokens in step_sizes(device.target):
        library = KernelLibrary(device.target, step_tokens, network.query_shape)
        spec = network.step(buffers, library)
        if ring_pages:
            operands = [buffers.positions, buffers.window_slot_mapping]
            slots = library.launch("ring_slots", operands, SIZES, size=ring_pages * PAGE_SIZE)
            spec = replace(spec, launches=[slots, *spec.launches])
        bundle.add_step(step_tokens, library.block_tokens, _with_stored_sizes(spec, ring_pages))


def _make_ring(network: Network, buffers: StepBuffers) -> int:
    """Makes the cache of sliding layers a ring, which needs nothing of the bundle's runner.

    Its page table is fixed, and a launch works out the slots. Returns how many pages it has.
    """
    table_width = -(-network.max_context // PAGE_SIZE)
    pages = min(window_pages(network.window) + STEP_PAGES, table_width)
    arrays = buffers.window_keys, buffers.window_values
    for array, length in zip(arrays, network.page_lengths(Cache.WINDOW), strict=True):
        array.buffer.grow(pages * length * array.dtype.size)
    table = np.arange(table_width, dtype=np.int32) % pages
    buffers.window_page_tables.buffer.grow(table.nbytes)
    buffers.window_page_tables.buffer.write(0, table)
    return pages


def _with_stored_sizes(step: PlanSpec, ring_pages: int) -> PlanSpec:
    """The step, with the parameters that a bundle gives it."""
    stored = {SIZES[name]: Var(spelling) for name, spelling in _STORED_NAMES["sizes"].items()}
    replaced: dict[Var, IndexLike] = {
        **stored,
        SIZES["tentative"]: 0,
        SIZES["window_pages"]: ring_pages,
    }
    launches = [
        replace(launch, values={v.name: x.substitute(replaced) for v, x in launch.sizes.items()})
        for launch in step.launches
    ]
    return PlanSpec(list(stored.values()), launches)
