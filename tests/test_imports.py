"""Importing a module changes no global state."""

import json
import sys

from tests.support.programs import PROJECT, run

# Some libraries change such state when they are imported. Their changes are taken out, so only ours remain.
PROBE = """
import builtins, gc, importlib, importlib.util, json, logging, os, pathlib, signal, sys

PACKAGES = sys.argv[1:]

def state():
    loggers = {"": logging.root, **logging.root.manager.loggerDict}
    found = {f"environment {name}": value for name, value in os.environ.items()}
    found |= {f"signal {number}": repr(signal.getsignal(number)) for number in signal.valid_signals()}
    found |= {"gc": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count())}
    found |= {"logging": (logging.getLogRecordFactory(), logging.getLoggerClass(), logging.root.manager.disable)}
    for name, one in loggers.items():
        if isinstance(one, logging.Logger):
            settings = (one.level, list(one.handlers), list(one.filters), one.disabled, not one.propagate)
            found[f"logger {name}"] = settings if any(settings) else None
    return found

def differences(one, other):
    return [key for key in one.keys() | other.keys() if one.get(key) != other.get(key)]

def import_library(name, globals=None, locals=None, fromlist=(), level=0):
    importer = (globals or {}).get("__name__", "").partition(".")[0]
    is_loaded = name in sys.modules and all(one in vars(sys.modules[name]) for one in fromlist or ())
    if is_loaded or importer not in PACKAGES or name.partition(".")[0] in PACKAGES or level:
        return real_import(name, globals, locals, fromlist, level)
    before = state()
    module = real_import(name, globals, locals, fromlist, level)
    after = state()
    expected.update({key: after.get(key) for key in differences(before, after) if before.get(key) == expected.get(key)})
    return module

real_import, builtins.__import__, expected = builtins.__import__, import_library, state()
changes, modules = {}, 0
for package in PACKAGES:
    root = pathlib.Path(importlib.util.find_spec(package).origin).parent
    for path in sorted(root.rglob("*.py")):
        name = ".".join((package, *path.relative_to(root).with_suffix("").parts)).removesuffix(".__init__")
        if name.endswith("__main__") and "__name__" not in path.read_text():  # importing it runs the command
            continue
        module, modules = importlib.import_module(name), modules + 1
        for public in getattr(module, "__all__", ()):  # some load on first use
            getattr(module, public)
        if changed := differences(expected, state()):
            changes[name], expected = changed, state()
print(json.dumps([modules, changes]))
"""


def test_no_module_changes_the_environment_gc_logging_or_signal_handlers():
    packages = [path.name for path in PROJECT.glob("*/*/src/*") if (path / "__init__.py").exists()]
    modules, changes = json.loads(run([sys.executable, "-c", PROBE, *packages]).ok().out)
    assert len(packages) >= 7 and modules > 200
    assert changes == {}


def test_the_probe_sees_a_change(tmp_path):
    (tmp_path / "guilty").mkdir()
    (tmp_path / "guilty/__init__.py").write_text("import gc, logging\ngc.disable()\nlogging.basicConfig()\n")
    _, changes = json.loads(run([sys.executable, "-c", PROBE, "guilty"], cwd=tmp_path).ok().out)
    assert sorted(changes["guilty"]) == ["gc", "logger "]
