"""AdamW in float64 NumPy. It shares no code with the library."""

import numpy as np


def adamw(
    param,
    grads,
    learning_rate,
    b1=0.9,
    b2=0.999,
    eps=1e-8,
    eps_root=0.0,
    weight_decay=1e-4,
    nesterov=False,
    amsgrad=False,
    cautious_weight_decay=False,
    bias_correction=True,
):
    """One leaf after a step for each of `grads`."""
    p = np.asarray(param).astype(np.float64)
    m = v = peak = np.zeros_like(p)

    def unbias(x, beta, t):
        return x / (1 - beta**t) if bias_correction else x

    for t, grad in enumerate(grads, 1):
        g = np.asarray(grad).astype(np.float64)
        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * g * g
        peak = np.maximum(peak, v)
        top = unbias(m, b1, t)
        if nesterov:
            top = b1 * unbias(m, b1, t + 1) + (1 - b1) * unbias(g, b1, t)
        direction = top / (np.sqrt(unbias(peak if amsgrad else v, b2, t) + eps_root) + eps)
        decays = direction * p > 0 if cautious_weight_decay else True
        p = p - learning_rate * (direction + weight_decay * p * decays)
    return p


def adamw_tree(params, grads, *args, **options):
    return {n: adamw(p, [g[n] for g in grads], *args, **options) for n, p in params.items()}
