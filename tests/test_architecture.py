"""Data flows one way through the package."""

import re

from support import ROOT

#: Each may import only those before it.
ORDER = [
    *("_common", "schedules", "_formats", "_rules", "_pipeline", "_sharding", "_backends"),
    *("_state", "_engine", "_interop", "_api", "flax", "__init__"),
]
SOURCES = {
    file.relative_to(ROOT / "optax_fused"): file.read_text(encoding="utf-8")
    for file in (ROOT / "optax_fused").rglob("*.py")
}


def test_no_folder_imports_a_later_one():
    for file, text in SOURCES.items():
        imported = re.findall(r"^\s*from optax_fused(?:\.| import )(\w+)", text, re.M)
        own = ORDER.index(file.parts[0].removesuffix(".py"))
        assert all(ORDER.index(name) <= own for name in imported), file


def test_jaxs_unstable_interfaces_are_used_from_one_module():
    users = [
        f.name for f, text in SOURCES.items() if re.search(r"jax\.(extend|interpreters|_src)", text)
    ]
    assert users == ["unstable.py"]
