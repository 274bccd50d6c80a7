"""Shapes."""

import torch

from ascend.oracles import case, integers

FAR = 2**63 - 1


def sliced(x, starts, ends, steps):
    return torch.from_numpy(x.numpy()[tuple(map(slice, starts, ends, steps))].copy())


case("Reshape", lambda x, out: x.reshape(out), out=(9, 10))
case("Flatten", torch.flatten, start_dim=1, end_dim=-1)
case("Squeeze", torch.squeeze, x=(3, 1, 5), dim=-2)
case("Unsqueeze", torch.unsqueeze)
case("Permute", torch.permute, dims=[2, 0, -2])
case("Permute", torch.permute, x=integers(0, 99, (4, 3), torch.uint8), dims=[1, 0])
case("Movedim", torch.movedim, source=0, destination=-1)
case("Flip", lambda x, dim: x.flip(dim))
case("Roll", lambda x, dim, shift: x.roll(shift, dim), shift=-7)
for turns in (1, 2, -1):
    case("Rot90", lambda x, turns: x.rot90(turns, (-2, -1)), turns=turns)
for start, end, step in ((1, FAR, 2), (-4, -1, 1), (4, 2, 1)):
    case("Slice", torch.ops.aten.slice, dim=-1, start=start, end=end, step=step)
case("StridedSlice", sliced, starts=[1, -1, 0], ends=[3, -FAR, 5], steps=[1, -2, 3])
case(
    "StridedSliceAssignV2",
    lambda x, source, start, end, step: x.slice_scatter(source, 0, start, end, step),
    x=(8, 3),
    source=(3, 3),
    start=1,
    end=-1,
    step=2,
)
case("Narrow", torch.narrow, start=-3, count=2)
case("SplitWithSize", lambda x, dim: list(x.split([1, 0, 3, 2], dim)), dim=-1)
case("Chunk", lambda x, chunks, dim: list(x.chunk(chunks, dim)), chunks=4, dim=1)
case("ChunkCat", lambda x, chunks, dim: torch._chunk_cat([x], dim, chunks), chunks=3, dim=1)
case("Cat", torch.cat, tensors=[(2, 3, 4), (2, 0, 4), (2, 1, 4), (2, 5, 4)], dim=-2)
case(
    "Cat", torch.cat, tensors=[integers(0, 9, (2, 3), torch.int8), integers(0, 999, (1, 3))], dim=0
)
case("Stack", torch.stack)
case("Vstack", torch.vstack, tensors=[(2, 3), (3,)])
for tensors in ([(2, 3), (2, 1)], [(3,), ()]):
    case("Hstack", torch.hstack, tensors=tensors)
case("Dstack", torch.dstack, tensors=[(3,), (1, 3), (1, 3, 2)])
case("Expand", lambda x, out: x.expand(out), x=(3, 1), out=(2, 3, 4))
case(
    "Meshgrid",
    lambda vectors: list(torch.meshgrid(vectors, indexing="ij")),
    vectors=[(2,), (3,), (4,)],
)
for repeats in ([2, 1, 3], [2]):
    case("Tile", torch.tile, x=(2, 3), repeats=repeats)
case("Expandv", lambda x, size: x.expand(size), x=(3, 1), size=[2, -1, 4])
case("Expandv", lambda x: x.repeat(2, 3), x=(3, 2), size=[6, 6])
case(
    "RepeatInterleaveIntWithDim",
    lambda x, repeats, dim: x.repeat_interleave(repeats, dim),
    repeats=3,
    dim=1,
    output_size=15,
)
case(
    "RepeatInterleaveInt",
    lambda x, repeats: x.repeat_interleave(repeats),
    repeats=2,
    output_size=180,
)
case(
    "RepeatInterleaveTensor",
    lambda x, repeats: x.repeat_interleave(repeats),
    x=(2, 3),
    repeats=torch.tensor([0, 2, 1, 0, 4, 0]),
    output_size=7,
)
