"""Update rules. A new one is a file beside this and an entry in `RULES`."""

from optax_fused._rules.adam import Adam
from optax_fused._rules.base import Rule
from optax_fused._rules.lion import Lion
from optax_fused._rules.muon import Muon
from optax_fused._rules.sgd import SGD

RULES: dict[str, type[Rule]] = {rule.name: rule for rule in (Adam, Lion, SGD, Muon)}
