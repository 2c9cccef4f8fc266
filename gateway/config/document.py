"""Reads a YAML file into plain data, remembering the line of every key.

Scalars stay text, and the schema gives them their types. YAML's own guesses would turn the flag
value `on` into `True` and the key `0123` into 83.
"""

import os
import re
from pathlib import Path

import yaml

from gateway.config.errors import ConfigError, KeyPath, Mistake, folded

MAX_FILE_BYTES = 2**20
MAX_VALUES = 100_000  # aliases can make a small file expand without end

_VARIABLE = re.compile(r"\$\$\{|\$\{([^}]*)\}?")
_NULL = "tag:yaml.org,2002:null"
_MERGE = "tag:yaml.org,2002:merge"


class YamlDocument:
    def __init__(self, file: Path) -> None:
        self.lines: dict[KeyPath, int] = {}
        self._file = file
        self._values = 0
        try:
            with file.open("rb") as stream:
                content = stream.read(MAX_FILE_BYTES + 1)
            if len(content) > MAX_FILE_BYTES:
                raise ConfigError(f"{file} is over 1 MiB, so it is not a configuration file.")
            root = yaml.compose(content, yaml.SafeLoader)  # tells UTF-8 from UTF-16 by the BOM
            self.data = self._convert(root, ()) if root else {}
        except OSError as error:
            raise ConfigError(f"Cannot read {file}: {error.strerror}.") from None
        except yaml.MarkedYAMLError as error:
            line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
            hint = "; indent with spaces, not tabs" if "\\t" in str(error.problem) else ""
            if not hint and ":\N{NO-BREAK SPACE}".encode() in content:  # pasted from a web page
                hint = "; a colon is followed by a no-break space, so retype that"
            raise ConfigError(f"{file}{line}: not valid YAML: {error.problem}{hint}") from None
        except yaml.YAMLError:
            raise ConfigError(f"{file} is not UTF-8 text; save it as UTF-8.") from None
        except (ValueError, OverflowError):
            raise ConfigError(f"{file} has a \\U escape that is no character.") from None
        except RecursionError:
            raise ConfigError(f"{file} is nested too deeply, or refers to itself.") from None

    def _convert(self, node: yaml.Node, path: KeyPath) -> object:
        self._values += 1
        if self._values > MAX_VALUES:
            raise ConfigError(f"{self._file} expands to more than {MAX_VALUES:,} values.")
        self.lines.setdefault(folded(path), node.start_mark.line + 1)
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path)
        if isinstance(node, yaml.SequenceNode):
            return [self._convert(item, (*path, i)) for i, item in enumerate(node.value)]
        assert isinstance(node, yaml.ScalarNode)
        return None if node.tag == _NULL else self._scalar(node, path)

    def _scalar(self, node: yaml.ScalarNode, path: KeyPath) -> object:
        text = _VARIABLE.sub(lambda match: self._variable(match[1], path), node.value)
        return typed(text) if _is_default(path) and not node.style else text

    def _mapping(self, node: yaml.MappingNode, path: KeyPath) -> object:
        own = [key for key, _ in node.value if key.tag != _MERGE]
        if not all(isinstance(key, yaml.ScalarNode) for key in own):
            raise self._error(path, "a key should be plain text; put it in quotes")
        if len(own) == 1 and _is_in_command(path):
            return f"{{{own[0].value}}}"  # an unquoted {port}
        seen = set()
        for key in own:
            self.lines[folded((*path, key.value))] = key.start_mark.line + 1
            if key.value in seen:
                raise self._error((*path, key.value), "this key is given twice")
            seen.add(key.value)
        mapping = {
            key.value: self._convert(value, (*path, key.value))
            for key, value in node.value
            if key.tag != _MERGE
        }
        for source in (value for key, value in node.value if key.tag == _MERGE):
            merged = self._convert(source, path)
            for part in merged if isinstance(merged, list) else [merged]:
                if not isinstance(part, dict):
                    raise self._error(path, "`<<` should name a set of `key: value` lines")
                mapping |= {key: value for key, value in part.items() if key not in mapping}
        return mapping

    def _variable(self, name: str | None, path: KeyPath) -> str:
        if name is None:
            return "${"
        if not name.isidentifier():
            raise self._error(path, "write a variable as ${NAME}, with no default, or ${ as $${")
        if not os.environ.get(name):
            hint = "; write {port} for the port that Gearshift picks" if name == "PORT" else ""
            raise self._error(path, f"the environment variable {name} is not set{hint}")
        return os.environ[name]

    def _error(self, path: KeyPath, message: str) -> ConfigError:
        return ConfigError.listing([Mistake(path, message)], str(self._file), self.lines)


def _is_default(path: KeyPath) -> bool:
    within = folded(path[2:5])
    return within[:1] == ("defaults",) or within[::2] == ("presets", "defaults")


def _is_in_command(path: KeyPath) -> bool:
    within = folded(path[2:-1])
    return within == ("command",) or (within[::2] == ("variants", "command") and len(within) == 3)


def typed(text: str) -> object:
    """A request default has no schema to give it a type, so it is read as JSON would be."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"[-+]?\d{1,30}", text):
        return int(text)
    return float(text) if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text) else text
