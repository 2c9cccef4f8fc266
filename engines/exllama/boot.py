"""Run as a script by ExLlama's Python, in which Gearshift is not installed.

It imports the one package `engines` by its path. Putting the folder above on `sys.path` instead
would let the gateway's packages shadow those that ExLlama was built against.
"""

import os
import sys
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

# Not when ExLlamaV3 runs this file again, in the processes that it starts for tensor parallelism.
if __name__ == "__main__":
    spec = spec_from_file_location("engines", Path(__file__).parents[1] / "__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules["engines"] = package = module_from_spec(spec)
    spec.loader.exec_module(package)
    # As if the environment were activated: torch looks for its ninja to build an extension.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    import_module("engines.exllama.main").main()
