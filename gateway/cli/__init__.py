"""The `gearshift` command, one module per subcommand."""

import os
import sys
from importlib.metadata import version
from keyword import iskeyword

from cyclopts import App

from engines.errors import EngineError
from gateway.config.errors import ConfigError
from gateway.errors import GatewayError

COMMANDS = {
    "serve": "Serve the library, some weights, or a configuration file.",
    "pull": "Put a model in the library, or update it.",
    "run": "Chat with a model in the terminal.",
    "list": "List the library's models, and whether they fit.",
    "show": "Show one model of the library.",
    "rm": "Remove a model from the library, and free its files.",
    "plan": "Say what fits, with which settings, and why.",
    "ps": "Show a running server's devices, variants and queues.",
    "bench": "Measure every variant on this hardware.",
    "install": "Install an engine in an environment of its own.",
    "check": "Check the configuration, drivers and engines.",
    "import": "Convert a configuration of llama-swap.",
    "schema": "Print the configuration's JSON Schema.",
}

app = App(
    name="gearshift",
    help="One OpenAI-compatible server in front of llama.cpp, vLLM and ExLlama.",
    version=lambda: version("gearshift"),
)
for position, (name, summary) in enumerate(COMMANDS.items()):
    # Named, not imported, so that each command loads only what it needs.
    module = f"{name}_" if iskeyword(name) else name
    function = "list_models" if name == "list" else module
    app.command(f"gateway.cli.{module}:{function}", name=name, help=summary, sort_key=position)
app.register_install_completion_command()


def main() -> None:
    try:
        app()
    except BrokenPipeError:  # A reader such as `head` has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (ConfigError, EngineError, GatewayError, OSError) as error:
        sys.exit(f"gearshift: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
