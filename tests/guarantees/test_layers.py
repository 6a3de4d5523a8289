"""The source's imports run one way."""

import ast
from graphlib import TopologicalSorter

from helpers import ROOT

LAYERS = """errors common kernels storage workers samples formats index sources decode state order batching ranks device
    engine loader ray lightning huggingface feeds cli""".split()
OPENERS = {"storage.cache", "storage.excerpts", "index.store", "loader.run"}  # of what earlier releases stored

SOURCE = ROOT / "webloader"
FILES = {".".join(path.relative_to(SOURCE).with_suffix("").parts): path for path in SOURCE.rglob("*.py")}


def imports(module):
    """Also those inside functions, and those that only serve annotations."""
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = [*module.split(".")[: -node.level], *filter(None, [node.module])]
            for alias in node.names:
                names = [*base, alias.name], [*base, alias.name, "__init__"], base, [*base, "__init__"]
                if (found := next(filter(FILES.__contains__, map(".".join, names)))) != module:
                    yield found


GRAPH = {module: set(imports(module)) for module in FILES}
EDGES = [(module, other) for module, others in GRAPH.items() for other in others]


def layer(module):
    return module.partition(".")[0]


def test_there_is_no_circle():
    TopologicalSorter(GRAPH).prepare()


def test_folders_import_only_earlier_ones():
    ranked = [(a, b) for a, b in EDGES if layer(a) in LAYERS and layer(b) in LAYERS]
    assert [(a, b) for a, b in ranked if LAYERS.index(layer(b)) > LAYERS.index(layer(a))] == []


def test_only_what_opens_stored_data_knows_of_legacy():
    assert {a for a, b in EDGES if layer(b) == "legacy" != layer(a)} == OPENERS


def test_orders_states_and_batching_know_of_no_single_format():
    generic = {b for a, b in EDGES if layer(a) in ("order", "state", "batching") and layer(b) == "formats"}
    assert generic == {"formats.reader"}
