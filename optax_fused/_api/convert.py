"""`convert_state`: a saved run, for another optimizer or another tree."""

from typing import Any

import optax

from optax_fused._common.checks import check_bool
from optax_fused._interop.convert import convert


def convert_state(
    state: Any, tx: optax.GradientTransformation, params: Any, *, partial: bool = False
) -> Any:
    """Turns the state of an optimizer into the state of `tx`.

    Either may be ours, in any format, or Optax's Adam, Lion or SGD, alone or in chains and
    wrappers. The moments, the counts, what `set_hyperparams` has set and the wrappers' own
    states carry over. What has no place in the new state raises.

    Args:
      state: A state, or what Orbax or `flax.serialization.msgpack_restore` returns for one
        without a target. That may be of any earlier format version.
      tx: The new optimizer.
      params: Its parameters.
      partial: Allows another tree. A new or unfrozen leaf starts fresh, on its own clock. A
        dropped leaf goes, and one that grew or shrank keeps the part that overlaps.
    """
    check_bool("partial", partial)
    return convert(state, tx, params, partial)
