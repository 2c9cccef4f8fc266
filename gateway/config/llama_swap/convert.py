"""Gearshift's configuration for one of llama-swap, and notes on all that has no equivalent.

Each model becomes a `command` variant, so its server runs with the very flags that it had.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path

import yaml
from yarl import URL

from gateway.config.document import typed
from gateway.config.errors import ConfigError
from gateway.config.llama_swap.commands import ServerCommand, as_text
from gateway.config.llama_swap.source import (
    Section,
    Unusable,
    as_json,
    expanded,
    merged,
    read,
    take,
    take_number,
    take_texts,
    words_of,
)
from gateway.config.load import parse_config
from gateway.config.schema import Config, Limits

_PORT = 8080  # llama-swap's own, which its clients have.
_LOG_LEVELS = {"debug": "debug", "warn": "warning", "error": "error"}
_THIS_MACHINE = ("localhost", "127.0.0.1", "0.0.0.0", "::1")
_USUAL_CHECKS = ("", "none", "/health", "/v1/models", "/v1/health")
_VARIABLES = "chat_template_kwargs"
_TASK_IN_NAME = {"rerank": "rerank", "embed": "embedding"}
_BY_MEMORY = "Gearshift measures each model, and keeps loaded as many as fit"
_WHY_NOT = {
    **dict.fromkeys(("groups", "matrix", "routing"), _BY_MEMORY),
    "profiles": "names are not switched while it runs; edit `aliases` and reload",
    "unlisted": "every model is listed, though a key can be held to some",
    "stripParams": "a request's own fields always count",
    "strip_params": "a request's own fields always count",
}


class Conversion:
    def __init__(
        self, paths: Sequence[Path], gpus: Sequence[str], check: Callable[[Config], object]
    ) -> None:
        """`gpus` are this machine's. `check` raises `ConfigError` for defaults that cannot work."""
        self.models: dict[str, Section] = {}
        self._gpus, self._check = gpus, check
        self._notes: dict[str, list[str]] = {}
        self._names: set[str] = set()
        origin = ", ".join(map(str, paths))
        try:
            source = read(paths)
            if not (source.get("models") or source.get("peers")):
                raise Unusable("it has no `models`. If they are in other files, name those too")
            self.settings = self._convert(source)
        except Unusable as error:
            raise ConfigError(f"{origin}: {error}.") from None
        if not self.models:
            raise ConfigError("\n".join([f"{origin}: no model can be carried over.", *self.notes]))

    @property
    def notes(self) -> list[str]:
        """One line each. What is true of several models is said once."""
        lines = (
            f"{', '.join(at)}: {text}." if at else f"{text}." for text, at in self._notes.items()
        )
        return [" ".join(line.split()) for line in lines]

    def text(self) -> str:
        notes = ["Imported from llama-swap.", *(["", "What differs:"] if self._notes else [])]
        notes += [f"- {note}" for note in self.notes]
        head = "".join(f"# {line}".rstrip() + "\n" for line in notes if line.isprintable())
        body = yaml.dump(
            self.settings | {"models": self.models},
            Dumper=_Dumper,
            sort_keys=False,
            allow_unicode=True,
            width=math.inf,
        )
        return f"{head}\n{body}"

    def _convert(self, source: Section) -> Section:
        macros, models = take(source, "macros", dict), take(source, "models", dict)
        source.pop("startPort", None)  # Gearshift picks free ports.
        source = expanded(source, macros)
        idle_seconds = take_number(source, "globalTTL")
        self._names = set(models)
        for name in list(models):
            with self._leaving_out(name):
                model = take(models, name, dict)
                own = {"MODEL_ID": name} | macros | take(model, "macros", dict)
                self._add(name, self._model(name, expanded(model, own), idle_seconds))
        self._peers(take(source, "peers", dict))
        for name, selector in take(source, "selectors", dict).items():
            with self._leaving_out(name):
                self._selector(name, take({name: selector}, name, dict))
        hooks = take(take(source, "hooks", dict), "on_startup", dict)
        for name in take_texts(hooks, "preload"):
            if model := self._model_called(name):
                model["preload"] = True
        settings = _settings(source)
        self._note_the_rest("", source)
        return settings

    def _model(self, name: str, source: Section, idle_seconds: int) -> Section:
        pairs = (each.partition("=") for each in take_texts(source, "env"))
        server = ServerCommand(words_of(take(source, "cmd", str)), {n: v for n, _, v in pairs})
        abilities = take(source, "capabilities", dict)
        if not server.serves_text or "text" not in (take_texts(abilities, "out") or ["text"]):
            raise Unusable("Gearshift serves no sound or images")
        server.listen_anywhere(self._port(name, take(source, "proxy", str)))
        if (path := take(source, "checkEndpoint", str)) not in _USUAL_CHECKS:
            self._note(name, f"it counts as ready once /v1/models answers, and not {path}")
        if "/" in server.words[0] and server.words[0][0] not in "/$":
            self._note(name, "its program's path now starts at this file's folder")
        if (ttl := take_number(source, "ttl", -1)) >= 0:
            idle_seconds = ttl
        limits = [str(take_number(source, "concurrencyLimit"))]
        limits.append(server.value("-np", "--parallel", "--max-num-seqs"))
        model = {
            "command": as_text(server.words),
            "stop_command": as_text(words_of(take(source, "cmdStop", str))),
            "env": server.env,
            "task": self._task(name, server, abilities),
            "device": server.devices(self._gpus),
            "slots": min((int(n) for n in limits if n.isdecimal() and int(n)), default=None),
            "remote_model": take(source, "useModelName", str),
            "api_key": server.value("--api-key").partition(",")[0],
            "idle_timeout": f"{idle_seconds}s" if idle_seconds > 0 else "never",
        }
        return self._with_names(name, model, source, server.sampling())

    def _task(self, name: str, server: ServerCommand, abilities: Section) -> str | None:
        if task := "rerank" if take(abilities, "reranker", str) == "true" else server.task:
            return task
        if task := next(
            (task for word, task in _TASK_IN_NAME.items() if word in name.lower()), None
        ):
            self._note(name, "its `task` is a guess from its name")
        return task

    def _port(self, name: str, proxy: str) -> str:
        try:
            url = URL(proxy.replace("{port}", "1") or "http://localhost:1")
        except ValueError:
            raise Unusable("its `proxy` is not a plain address") from None
        if url.host not in _THIS_MACHINE:
            self._note(name, f"its server must now listen on 127.0.0.1, and not on {url.host}")
        if url.path != "/":
            self._note(name, f"its server must now have its API at /v1, and not under {url.path}")
        return str(url.port) if proxy else ""

    def _with_names(self, name: str, model: Section, source: Section, flags: Section) -> Section:
        """Add the aliases, and the defaults and presets that its `flags` and filters amount to."""
        filters = take(source, "filters", dict)
        forced, by_name = take(filters, "setParams", dict), take(filters, "setParamsByID", dict)
        if forced or by_name:
            self._note(name, "what `filters` set are defaults now, so a request's own values win")
        shared = self._defaults(name, model, {}, flags | forced)
        fields = {
            each: self._defaults(name, model, shared, take(by_name, each, dict))
            for each in dict.fromkeys([name, *take_texts(source, "aliases"), *by_name])
        }
        own = fields.pop(name)
        for each, defaults in fields.items():
            if (theirs := defaults.get(_VARIABLES)) and set(own.get(_VARIABLES) or ()) - set(
                theirs
            ):
                self._note(each, f"it also gets the other `{_VARIABLES}` of {name}")
        others = {each: fields[each] for each in fields if self._claim(name, each)}
        self._note_the_rest(name, source | filters)
        return model | {
            "aliases": [each for each, defaults in others.items() if defaults == own],
            "defaults": own,
            "presets": {
                each: {"defaults": _difference(defaults, own)}
                for each, defaults in others.items()
                if defaults != own
            },
        }

    def _defaults(self, name: str, model: Section, kept: Section, fields: Section) -> Section:
        """`kept`, and over it those of the `fields` that Gearshift takes."""
        for path, value in as_json(fields).items():
            key, *inner = path.split(".")  # llama-swap reads a key as a path.
            for each in reversed(inner):
                value = {each: value}
            if problem := self._problem(name, model | {"defaults": {key: value}}, ".defaults."):
                self._note(name, f"the parameter {problem}, so it is no default")
            else:
                kept = merged(kept, {key: value}) if inner else kept | {key: value}
        return kept

    def _peers(self, peers: Section) -> None:
        offered = []
        for peer in list(peers):
            with self._leaving_out(peer):
                source = take(peers, peer, dict)
                server = {"url": take(source, "proxy", str).rstrip("/") + "/v1"}
                server["api_key"] = take(source, "apiKey", str)
                offered += [(peer, each, server, source) for each in take_texts(source, "models")]
        counts = Counter(remote for _, remote, _, _ in offered)
        for peer, remote, server, source in offered:
            name, alone = f"{peer}/{remote}", counts[remote] == 1 and remote not in self._names
            self._names.add(name)
            own = deepcopy(source) | {"aliases": [remote] if alone else []}
            with self._leaving_out(name):
                self._add(name, self._with_names(name, server | {"remote_model": remote}, own, {}))

    def _selector(self, name: str, source: Section) -> None:
        first, *others = take_texts(source, "targets") or [""]
        if not (model := self._model_called(first)):
            raise Unusable("its first target is not here")
        if others and take(source, "strategy", str) != "pin":
            self._note(
                name, f"it always means {first}; to choose by load, make its targets variants"
            )
        if self._claim(name, name):
            if first in model.get("presets", ()):
                model["presets"][name] = model["presets"][first]
            else:
                model.setdefault("aliases", []).append(name)

    def _add(self, name: str, model: Section) -> None:
        if problem := self._problem(name, model, f"models.{name}"):
            raise Unusable(problem.lstrip(".: "))
        self.models[name] = _present(model)

    def _problem(self, name: str, model: Section, after: str) -> str:
        """The first mistake in a model whose place holds `after`, told from there on."""
        try:
            self._check(parse_config({"models": {name: _present(model)}}))
        except ConfigError as error:
            return str(error).splitlines()[0].partition(after)[2].rstrip(".")
        return ""

    def _model_called(self, name: str) -> Section | None:
        for own, model in self.models.items():
            if name in (own, *model.get("aliases", ()), *model.get("presets", ())):
                return model
        return None

    def _claim(self, owner: str, name: str) -> bool:
        if taken := name in self._names:
            self._note(owner, f"the name {name} is left out, since another model has it")
        self._names.add(name)
        return not taken

    @contextmanager
    def _leaving_out(self, name: str) -> Iterator[None]:
        try:
            yield
        except Unusable as error:
            for names in self._notes.values():
                names[:] = [each for each in names if each != name]
            self._notes = {text: names for text, names in self._notes.items() if names}
            self._note(name, f"LEFT OUT, because {error}")

    def _note_the_rest(self, name: str, unread: Section) -> None:
        keys = [key for key, value in unread.items() if value not in (None, "", "false", {}, [])]
        for key in (key for key in keys if key in _WHY_NOT):
            self._note(name, f"`{key}` is not carried over: {_WHY_NOT[key]}")
        if others := [f"`{key}`" for key in keys if key not in _WHY_NOT]:
            self._note(name, f"there is no equivalent of {', '.join(others)}")

    def _note(self, name: str, text: str) -> None:
        names = self._notes.setdefault(text, [])
        if name and name not in names:
            names.append(name)


def _settings(source: Section) -> Section:
    """llama-swap's keys open all of it, so they are admins' here."""
    server = {
        "port": _PORT,
        "api_keys": [{"key": key, "admin": True} for key in take_texts(source, "apiKeys")],
        "log_level": _LOG_LEVELS.get(take(source, "logLevel", str).lower()),
    }
    seconds, usual = take_number(source, "healthCheckTimeout"), Limits()
    limits = {
        key: f"{seconds}s" for key in ("start_timeout", "max_wait") if seconds > getattr(usual, key)
    }
    return _present({"server": _present(server), "limits": limits})


def _difference(preset: Section, inherited: Section) -> Section:
    """A null takes away what the model has and the preset does not."""
    changed = {key: value for key, value in preset.items() if inherited.get(key) != value}
    return changed | {key: None for key in inherited if key not in preset}


def _present(section: Section) -> Section:
    return {key: value for key, value in section.items() if value}


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Quotes keep as text what would be a number among defaults."""
        style = "|" if "\n" in text else None if typed(text) == text else "'"
        return self.represent_scalar("tag:yaml.org,2002:str", str(text), style)


_Dumper.add_multi_representer(str, _Dumper.represent_text)
_Dumper.add_representer(str, _Dumper.represent_text)
