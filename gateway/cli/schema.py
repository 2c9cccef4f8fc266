"""`gearshift schema`."""

import json

from gateway.config.schema import Config


def schema() -> None:
    """Print the configuration's JSON Schema, for editors."""
    print(json.dumps(Config.model_json_schema() | {"title": "Gearshift configuration"}, indent=2))
