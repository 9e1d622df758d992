"""Orthogonalises a batch of matrices, by an odd polynomial that is applied several times."""

from collections.abc import Sequence
from itertools import pairwise

from updaters.config.kit import Kit
from updaters.config.updater import Value

Triple = tuple[float, float, float]

POLAR_EXPRESS = (  # timm's table (arXiv 2505.16932)
    (8.237312490495555, -23.157747414558198, 16.680568411445915),
    (4.082441999064835, -2.893047735332586, 0.5252849256975648),
    (3.9263479922546582, -2.8547468034765298, 0.5318022422894988),
    (3.2982187133085143, -2.424541981026706, 0.48632008358844075),
    (2.2970369434552573, -1.63662558125903, 0.4002628455953627),
    (1.8763805351440397, -1.2347896577722228, 0.35891887501668385),
    (1.8564423485617974, -1.2132449880935525, 0.3568003487825883),
    (1.8749994008682747, -1.2499988017229169, 0.3749994008546422),
)
_GRAM_FROM = 1.5  # columns for each row. Below it, the small products cost more than they save.


def orthogonalised(
    kit: Kit, x: Value, triples: Sequence[Triple], epsilon: Value, dtype: str
) -> Value:
    """`x` after one Newton-Schulz step for each triple.

    A triple has the coefficients of x, x**3 and x**5. `dtype` is Muon's `ns_dtype`.
    """
    xp, given = kit.xp, x.dtype
    if x.shape[1] > x.shape[2]:  # keeps the Gram matrix small
        flipped = orthogonalised(kit, xp.matrix_transpose(x), triples, epsilon, dtype)
        return xp.matrix_transpose(flipped)
    # Scaled first, so that a float32 square cannot overflow.
    over = {"axis": (1, 2), "keepdims": True}
    largest = xp.clip(xp.maximum(xp.max(x, **over), -xp.min(x, **over)), min=1e-30)
    x = x / largest
    x /= xp.maximum(kit.norms(x), epsilon / largest)
    if dtype == "bfloat16" or (dtype == "auto" and kit.is_on_gpu(x)):
        return xp.astype(_in_bfloat16(kit, x, triples), given)
    x = x if dtype == "auto" else xp.astype(x, getattr(xp, dtype), copy=False)
    # The Gram form loses digits with each step, so it starts again after 2 and then after every 3.
    is_wide, count = x.shape[2] > _GRAM_FROM * x.shape[1], len(triples)
    starts = [0, *range(2, count, 3)] if is_wide and count else range(count)
    for start, stop in pairwise([*starts, count]):
        x = _factor(kit, kit.symmetric(x, xp.matrix_transpose(x)), triples[start:stop]) @ x
    return xp.astype(x, given, copy=False)


def _factor(kit: Kit, gram: Value, triples: Sequence[Triple]) -> Value:
    """What these steps multiply x by, from x @ x.T alone. All the products here are symmetric."""
    total = None
    for number, (a, b, c) in enumerate(triples, start=1):
        step = kit.plus_identity(kit.symmetric(gram, gram, c, b), a)
        total = step if total is None else kit.symmetric(total, step)
        if number < len(triples):
            gram = kit.symmetric(kit.symmetric(step, gram), step)
    return total


def _in_bfloat16(kit: Kit, x: Value, triples: Sequence[Triple]) -> Value:
    """The steps in bfloat16, rounded in torch's order. The Gram form would blow up here."""
    x = kit.narrowed(x)
    for a, b, c in triples:
        gram = kit.narrowed(x @ kit.xp.matrix_transpose(x))
        polynomial = kit.narrowed(kit.product_plus(c, gram, gram, b, gram))
        x = kit.narrowed(kit.product_plus(1.0, polynomial, x, a, x))
    return x
