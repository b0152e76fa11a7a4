"""Static checks of the dashboard's JavaScript modules."""

import re
from graphlib import TopologicalSorter
from importlib.resources import files

# Matches `from "./a.js"`, `import "./a.js"` and the dynamic `import("./a.js")`.
IMPORT_PATTERN = re.compile(r"""\b(?:from|import)\s*\(?\s*["'`]\./([^"'`]+)""")


def test_the_import_graph_has_no_cycle():
    imports_by_module = {
        script.name: set(IMPORT_PATTERN.findall(script.read_text(encoding="utf-8")))
        for script in (files("app.dashboard") / "static" / "scripts").iterdir()
    }
    assert "map.js" in imports_by_module["charts.js"]  # The pattern finds this dynamic import.
    assert set().union(*imports_by_module.values()) == set(imports_by_module) - {"main.js"}
    TopologicalSorter(imports_by_module).prepare()  # This raises CycleError, which lists the cycle.
