"""No rule lacks a test. The tests name their rules, and fail if those do not fire."""

import re
from pathlib import Path

from onnxpass_passes import cleanup, fuse


def test_each_rule_is_named_by_a_test():
    families = [cleanup.Simplify(), *(getattr(fuse, name) for name in fuse.__all__)]
    rules = {rule.name for family in families for rule in getattr(family, "rules", ())}
    folder = Path(__file__).parent
    text = "".join((folder / name).read_text() for name in ("test_cleanup.py", "test_fusions.py"))
    named = " ".join(re.findall(r'"([a-z_ ]+)[:"]', text)).split()
    assert len(rules) > 60
    assert not rules.difference(named)
