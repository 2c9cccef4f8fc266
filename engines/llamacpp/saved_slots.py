"""Saves llama-server's prompt caches before it stops, and restores them when it has started again.

It can save only a slot, and keeps its other caches in RAM: with one cache for all slots, that is
every conversation but the last. So each of those is first called back into a slot. A restore goes
the other way, and leaves it to llama-server to match requests with caches.
"""

import asyncio
import logging
import re
import secrets
from array import array
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Any

from msgspec import Struct

from engines.base import Launch
from engines.command_line import CommandLine, fingerprint
from engines.errors import EngineError, Refused
from engines.http import HttpClient
from engines.llamacpp import flags
from engines.llamacpp.conversations import Conversation, History
from engines.llamacpp.preamble import tokenize
from engines.messages import Generation
from engines.saved_prompts import SavedFile
from engines.sizing import counted, format_bytes
from engines.weights.stamps import stamp

log = logging.getLogger(__name__)

# Another model is waiting. A solid-state disk takes several long prompts in this time.
SAVE_SECONDS = 10.0
# A call has hung if it takes longer than this, and the time that a hard disk needs for its file.
CALL_SECONDS = 3.0
_SLOW_BYTES_PER_SECOND = 100e6
_FEWEST_TOKENS = 32  # Little more than a template's own.
_HEADER_BYTES = 256  # A file begins with a few words, and then its tokens.
# llama-server loads a prompt's cache into a slot, and only then checks its tokens. So a prompt that
# ends with this one fetches the cache, and is neither read nor answered.
_INVALID_TOKEN = 2**31 - 1
_READING = re.compile(rb"\nllamacpp:prompt_(tokens|seconds)_total ([\d.e+-]+)")
# A restored cache would be taken for any adapter's; and a sleeping server has none to save.
_RULING_OUT = ("--slot-save-path", "--lora", "--lora-scaled", "--sleep-idle-seconds")


class _Saved(Struct):
    n_saved: int
    n_written: int


class _Tokens(Struct):
    tokens: list[int]


class _Completion(Struct):
    id_slot: int


async def offer_folder(line: CommandLine, launch: Launch, program: Path) -> bool:
    """Let llama-server save its slots, where that is safe. Drops what other settings have saved."""
    saved, files, fit = launch.saved_prompts, launch.files, launch.fit
    if saved is None:
        return False
    # Older builds would leave a draft model's cache out of step.
    drafts = (files.draft or line.is_given("--model-draft")) and not flags.is_recent(line)
    usable = line.offers("--slot-save-path") and not any(map(line.is_given, _RULING_OUT))
    if files.lora or drafts or not usable:
        await saved.clear()
        return False
    paths = filter(None, (files.weights, files.draft, files.mmproj))
    settings = (
        await asyncio.to_thread(lambda: (fingerprint(program), stamp(paths))),
        launch.spec,
        (fit.context, fit.slots, [device.kind for device in fit.devices]),
        [fit.options.get(n) for n in ("kv_cache", "flash_attention", "shared_cache", "mtp_tokens")],
    )
    if saved.history is None or saved.history.settings != settings:
        saved.history = History(settings)
        await saved.clear()
    try:
        await saved.make_folder()
    except OSError as error:
        log.warning("Prompt caches cannot be saved in %s: %s", saved.folder, error.strerror)
        return False
    line.require("--slot-save-path", saved.folder)
    return True


class SavedSlots:
    def __init__(
        self,
        client: HttpClient,
        launch: Launch,
        render: Callable[[Generation], Awaitable[Any]],
    ) -> None:
        assert launch.saved_prompts is not None
        saved = launch.saved_prompts
        self.history: History = saved.history
        self._client, self._saved, self._render = client, saved, render
        self._model, self._label = launch.spec.model, f"{launch.spec.model} / {launch.spec.variant}"
        fit = launch.fit
        self._slots, self._shared = fit.slots, "shared_cache" in fit.options
        self._bytes_per_token = fit.request_kv_bytes / (fit.context or 1)
        self._heads: list[bytes] = []
        """The start of each file saved, which holds its tokens."""

    async def is_supported(self) -> bool:
        """Some builds save no slot of a model that can see. Call it while the slots are empty."""
        with suppress(EngineError, TimeoutError):
            async with asyncio.timeout(CALL_SECONDS):
                await self._client.call("/slots/0?action=erase", {}, dict)
            return True
        return False

    async def save(self) -> None:
        """Never raises, and what it has saved before a failure is kept."""
        history, began = self.history, monotonic()
        try:
            async with asyncio.timeout(SAVE_SECONDS):
                await self._save_if_it_pays()
        except (EngineError, OSError) as error:
            if isinstance(error, TimeoutError) and self._saved.files:
                log.info("%s had time to save only some of its prompt caches.", self._label)
            else:
                self._setback(_cause(error))
        history.copy_seconds = monotonic() - began
        await self._saved.sweep()
        self._report("saved", self._saved.files, history.copy_seconds)

    async def restore(self) -> bool:
        """False if the engine has hung or died of it, and so must be started again."""
        files, self._saved.files, began = self._saved.files, [], monotonic()
        free, restored = list(range(1 if self._shared else self._slots)), []
        try:
            for file in reversed(files):  # What is restored last is the last to be dropped.
                async with asyncio.timeout(_allowed_seconds(2 * file.size_bytes)):
                    slot = free.pop() if free else await self._vacate_a_slot()
                    if await self._restore(slot, file):
                        restored.append(file)
        except (EngineError, OSError) as error:
            self._setback(_cause(error))
            self.history.forget_saved()
            return False
        finally:
            await self._saved.clear()
        if len(restored) < len(files):
            self._setback("llama-server could not read a saved file")
            self.history.forget_saved()
        self.history.copy_seconds += (seconds := monotonic() - began)
        self.history.restored_tokens = sum(file.tokens for file in restored)
        self._report("restored", restored, seconds)
        return True

    async def _save_if_it_pays(self) -> None:
        history = self.history
        history.forget_saved()
        if history.stops_to_skip:
            history.stops_to_skip -= 1
            return
        await self._count_reading()
        if problem := history.judge_restore():
            self._setback(problem)
        if history.stops_to_skip or not history.conversations:
            return
        await self._saved.make_folder()
        await self._empty_slots(max(each.tokens for each in history.conversations))
        for conversation in history.conversations:
            with suppress(Refused):  # It was refused the first time too.
                await self._save_from_ram(conversation)

    async def _count_reading(self) -> None:
        async with asyncio.timeout(CALL_SECONDS):
            _, page = await self._client.get("/metrics")
        totals = {name: float(value) for name, value in _READING.findall(page)}
        self.history.read_tokens += totals.get(b"tokens", 0)
        self.history.read_seconds += totals.get(b"seconds", 0)

    async def _save_from_ram(self, conversation: Conversation) -> None:
        if conversation.tokens < _FEWEST_TOKENS:
            return
        prompt = await self._render(conversation.request)
        if isinstance(prompt, str):
            if "<__media" in prompt:  # Its tokens are not known.
                return
            body = {"content": prompt, "add_special": True}
            prompt = (await self._client.call("/tokenize", body, _Tokens)).tokens
        # The last few may have merged with the start of the answer.
        signature = array("i", prompt[:-4]).tobytes()
        if not any(signature in head for head in self._heads):
            # It looks only among the caches of which a prompt has a quarter or more.
            answer = conversation.answer.so_far()
            written = await tokenize(self._client, self._model, answer.reasoning + answer.text)
            body = {"prompt": [*prompt, *written, _INVALID_TOKEN], "n_predict": 1}
            with suppress(Refused):
                await self._client.call("/completion", body, _Completion)
            await self._empty_slots(conversation.tokens)
        if any(signature in head for head in self._heads):
            conversation.saved_tokens = len(prompt)

    async def _empty_slots(self, most_tokens: int) -> None:
        """Save and erase each. Nothing tells what a slot holds, short of saving it."""
        most_bytes = int(most_tokens * self._bytes_per_token)
        for slot in range(self._slots):
            async with asyncio.timeout(_allowed_seconds(most_bytes)):
                if await self._saved.has_room(most_bytes):
                    await self._save(slot)
                await self._client.call(f"/slots/{slot}?action=erase", {}, dict)

    async def _save(self, slot: int) -> None:
        path = self._saved.folder / secrets.token_hex(8)
        path.touch(mode=0o600)  # llama-server would make it readable by all.
        body = {"filename": path.name}
        reply = await self._client.call(f"/slots/{slot}?action=save", body, _Saved)
        if not reply.n_written:
            raise OSError("llama-server could not write its file")
        if reply.n_saved >= _FEWEST_TOKENS:
            head_bytes = _HEADER_BYTES + array("i").itemsize * reply.n_saved
            self._heads.append(await asyncio.to_thread(_head_of, path, head_bytes))
            await self._saved.keep(SavedFile(path, path.stat().st_size, reply.n_saved))

    async def _restore(self, slot: int, file: SavedFile) -> bool:
        with suppress(Refused, FileNotFoundError):
            if file.path.stat().st_size == file.size_bytes:
                body = {"filename": file.path.name}
                await self._client.call(f"/slots/{slot}?action=restore", body, dict)
                return True
        return False

    async def _vacate_a_slot(self) -> int:
        """A tiny request makes llama-server move a cache into RAM."""
        body = {"prompt": [0], "n_predict": 1}
        return (await self._client.call("/completion", body, _Completion)).id_slot

    def _setback(self, cause: str) -> None:
        self.history.note_setback()
        stops = self.history.stops_to_skip
        pause = f" None is saved for the next {stops} swaps." if stops else ""
        log.warning("%s gained nothing by saving prompt caches: %s.%s", self._label, cause, pause)

    def _report(self, what: str, files: list[SavedFile], seconds: float) -> None:
        if files:
            tokens = counted(sum(file.tokens for file in files), "token")
            size = format_bytes(sum(file.size_bytes for file in files))
            caches = counted(len(files), "prompt cache")
            log.info(
                "%s %s %s (%s, %s) in %.2f s.", self._label, what, caches, tokens, size, seconds
            )


def _allowed_seconds(size_bytes: int) -> float:
    return CALL_SECONDS + size_bytes / _SLOW_BYTES_PER_SECOND


def _cause(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "llama-server did not answer in time"
    return (error.for_log if isinstance(error, EngineError) else str(error)).rstrip(".")


def _head_of(path: Path, size_bytes: int) -> bytes:
    with path.open("rb") as file:
        return file.read(size_bytes)
