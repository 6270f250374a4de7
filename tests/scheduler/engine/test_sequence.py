import ast
from pathlib import Path

from phalanx import scheduler
from phalanx.scheduler.engine.sequence import Sequence
from tests.simulation.model import make_request


def test_only_a_sequences_own_methods_change_it():
    fields, written = vars(Sequence(make_request(""), 1, 0)), []
    package = Path(scheduler.__file__).parent
    for path in [*package.glob("engine/**/*.py"), *package.glob("runtime/*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and node.attr in fields:
                written.append((path.name, ast.unparse(node)))
    # Other classes have fields of the same names.
    others = {name for _, name in written if not name.startswith("self.")}
    assert ("sequence.py", "self.scheduled") in written
    assert others <= {"engine.rope_switch", "cursor.cache", "job.number"}


def test_a_sequence_has_few_enough_fields_for_quick_access():
    """With 30, the engine's work for a large decode step takes twice as long."""
    assert len(vars(Sequence(make_request(""), 1, 0))) < 30
