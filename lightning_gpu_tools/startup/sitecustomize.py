"""Python runs this at its start. It imports nothing that the script would not, and may be run by any Python."""

import atexit
import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec


def _run_the_hidden_one() -> None:
    sys.path[:] = [each for each in sys.path if os.path.abspath(each) != os.path.dirname(os.path.abspath(__file__))]
    spec = PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(module)


def _await_imports() -> None:
    try:
        import wrapt

        from lightning_gpu_tools import startup
    except ImportError:  # the script has started another Python
        return
    for module, function in startup.after_imports().items():
        wrapt.register_post_import_hook(function, module)
    atexit.register(startup.say_if_nothing_was_watched)


if __name__ == "sitecustomize":
    try:
        _run_the_hidden_one()
    finally:
        _await_imports()
