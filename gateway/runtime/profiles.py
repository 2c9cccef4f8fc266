"""Keeps what the scheduler has learnt of each variant, from one run to the next."""

import hashlib
import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from engines.atomic import write_atomically
from engines.folders import state_dir
from engines.spec import Spec

log = logging.getLogger(__name__)

FORMAT = 1


class Profiles:
    """One file a variant, named by its identity: hardware, engine version, weights and settings.

    Every method blocks. The gateway can serve without profiles, so problems are only logged.
    """

    def __init__(self) -> None:
        self.folder = state_dir() / "profiles"
        self._checksums: dict[str, str] = {}
        self._from_a_later_release: set[str] = set()

    def load(self, identity: str) -> Mapping[str, Any] | None:
        file = self._file(identity)
        try:
            stored = json.loads(file.read_bytes())
            if stored["format"] > FORMAT:
                log.warning("%s is from a later Gearshift; it is left as it is.", file)
                self._from_a_later_release.add(identity)
                return None
            if stored["checksum"] != _checksum(stored["profile"]):
                raise ValueError("its checksum is wrong")
        except FileNotFoundError:
            return None
        except OSError as error:
            log.warning("Cannot read the profile %s: %s", file, error.strerror)
            return None
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            aside = file.with_suffix(".damaged")
            log.warning("A profile is damaged (%s), and is set aside as %s", error, aside)
            with suppress(OSError):
                file.replace(aside)
            return None
        self._checksums[identity] = stored["checksum"]
        return dict(stored["profile"])

    def save(self, identity: str, spec: Spec, profile: Mapping[str, Any]) -> bool:
        profile = json.loads(json.dumps(profile))  # as it will be read back: keys become text
        checksum = _checksum(profile)
        if self._checksums.get(identity) == checksum or identity in self._from_a_later_release:
            return True
        about = {"model": spec.model, "variant": spec.variant, "engine": spec.engine}
        stored = {"format": FORMAT, **about, "checksum": checksum, "profile": profile}
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            write_atomically(self._file(identity), json.dumps(stored).encode())
        except OSError as error:
            log.warning("Cannot store a profile in %s: %s", self.folder, error.strerror)
            return False
        self._checksums[identity] = checksum
        return True

    def _file(self, identity: str) -> Path:
        return self.folder / f"{hashlib.sha256(identity.encode()).hexdigest()[:24]}.json"


def _checksum(profile: object) -> str:
    return hashlib.sha256(json.dumps(profile, sort_keys=True).encode()).hexdigest()[:16]
