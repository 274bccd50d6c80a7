"""Linear algebra."""

import torch
from torch import linalg

from ascend.oracles import Draw, assert_close, case, integers


def regular(*shape):
    """Matrices whose singular values are far apart and far from zero, with no pattern of size."""

    def drawn(draw):
        u, _, vt = linalg.svd(draw.normal(*shape), full_matrices=False)
        return u * torch.linspace(0.75, 2, u.shape[-1]) @ vt

    return drawn


def positive_definite(draw):
    a = regular(2, 4, 4)(draw)
    return a @ a.mT


def of_rank_two(draw):
    """Small integers, so that no rounding raises the rank."""
    return (draw.integers(-3, 4, 3, 5, 2) @ draw.integers(-3, 4, 3, 2, 4)).double()


def dominant(draw):
    return draw.uniform(-0.5, 0.5, 2, 4, 4) + 2 * torch.eye(4)


def same_but_for_signs(columns, rows=None):
    """A judge of factors, where a column of one and the same row of another may change sign. Spare
    vectors need only be orthonormal to the rest."""

    def judge(found, expected, values):
        count = min(values["a"].shape[-2:])
        vectors, right = found[columns], expected[columns]
        signs = (vectors.double() * right).sum(-2, keepdim=True).sign()[..., :count]
        assert_close(vectors[..., :count], right[..., :count] * signs)
        for name in expected.keys() - {columns, rows}:
            assert_close(found[name], expected[name])
        if rows:
            assert_close(found[rows][..., :count, :], expected[rows][..., :count, :] * signs.mT)
        if rows == "r":
            assert not found[rows].tril(-1).any()
        for square in (vectors, found.get("vt")):
            if square is not None and square.shape[-1] == square.shape[-2] > count:
                assert_close(square @ square.mT, torch.eye(square.shape[-1]).expand_as(square))

    return judge


SINGLE = (torch.float32, torch.float64)
SQUARE = regular(2, 4, 4)

for upper in (False, True):
    case(
        "LinalgCholesky",
        lambda a, upper: linalg.cholesky(a, upper=upper),
        a=positive_definite,
        upper=upper,
    )
for shape, mode in (((2, 5, 3), 0), ((5, 3), 1), ((3, 5), 0)):
    case(
        "LinalgQr",
        lambda a, mode: linalg.qr(a, ["reduced", "complete"][mode]),
        judge=same_but_for_signs("q", "r"),
        dtypes=SINGLE,
        a=regular(*shape),
        mode=mode,
    )
for shape, is_full in (((2, 5, 3), False), ((5, 3), True), ((3, 5), True)):
    case(
        "Svd",
        lambda a, is_full=is_full: linalg.svd(a, is_full),
        judge=same_but_for_signs("u", "vt"),
        dtypes=SINGLE,
        a=regular(*shape),
    )
case(
    "Eigh",
    lambda a: linalg.eigh(a),
    judge=same_but_for_signs("vectors"),
    dtypes=SINGLE,
    a=positive_definite,
)

for shape in ((2, 4, 4), (5, 3), (3, 5), (18, 18)):
    case("Lu", lambda a: linalg.lu_factor(a), a=regular(*shape))
FACTORS, PIVOTS = linalg.lu_factor(SQUARE(Draw(0)))
case("LuSolve", linalg.lu_solve, factors=FACTORS, pivots=PIVOTS, b=(3, 1, 4, 2))
case(
    "LuSolve",
    linalg.lu_solve,
    factors=lambda draw: dominant(draw)[0],
    pivots=integers(1, 5, (4,), torch.int32),
    b=(4, 3),
)
for b in ((2, 4, 3), (3, 1, 4, 2), (4,)):
    case("Solve", linalg.solve, a=SQUARE, b=b)
for upper, transpose, unitriangular in (
    (False, False, False),
    (True, True, False),
    (True, False, True),
):
    case(
        "TriangularSolve",
        lambda a, b, upper, transpose, unitriangular: linalg.solve_triangular(
            a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unitriangular
        ),
        a=dominant,
        b=(4, 3),
        upper=upper,
        transpose=transpose,
        unitriangular=unitriangular,
    )
case("Inverse", linalg.inv, a=SQUARE)
case("Det", linalg.det, a=SQUARE)
case("Slogdet", linalg.slogdet, a=regular(6, 4, 4))
case("Logdet", torch.logdet, a=regular(6, 4, 4))

for a in (regular(2, 3, 5), of_rank_two):
    case("Pinverse", linalg.pinv, a=a)
for a, b in ((regular(2, 5, 3), (2, 5, 2)), (regular(3, 5), (3,)), (of_rank_two, (3, 5, 2))):
    case("Lstsq", lambda a, b: linalg.lstsq(a, b, driver="gelsd").solution, a=a, b=b)
case("MatrixRank", lambda a: linalg.matrix_rank(a), a=of_rank_two, tolerance=0.0)
case(
    "MatrixRank",
    lambda a, tolerance: linalg.matrix_rank(a, atol=tolerance),
    a=regular(3, 5, 4),
    tolerance=1.0,
)
for exponent in (5, 0, -2):
    case("MatrixPower", linalg.matrix_power, a=SQUARE, exponent=exponent)
case(
    "MatrixExp",
    linalg.matrix_exp,
    a=lambda draw: draw.normal(3, 4, 4) * torch.tensor([0.01, 1, 4]).view(3, 1, 1),
)
