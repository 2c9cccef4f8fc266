"""The `gearshift` command, one module per subcommand."""

import sys
from importlib.metadata import version

from cyclopts import App

from engines.errors import EngineError
from gateway.config.errors import ConfigError
from gateway.errors import GatewayError

COMMANDS = ("serve", "plan", "ps", "bench", "install", "check", "schema")

app = App(
    name="gearshift",
    help="One OpenAI-compatible server in front of llama.cpp, vLLM and ExLlama.",
    version=lambda: version("gearshift"),
)
for position, name in enumerate(COMMANDS):
    # Named, not imported, so that each command loads only what it needs.
    app.command(f"gateway.cli.{name}:{name}", name=name, sort_key=position)
app.register_install_completion_command()


def main() -> None:
    try:
        app()
    except (ConfigError, EngineError, GatewayError, OSError) as error:
        sys.exit(f"gearshift: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
