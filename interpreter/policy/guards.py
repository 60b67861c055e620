"""Screens code before it runs: by patterns, which catch accidents and are no boundary, and by a judge."""

import asyncio
import json
import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import re2
from pydantic import BaseModel, ValidationError

from interpreter.common import limits
from interpreter.models.admin import Action, Judge
from interpreter.policy.egress_rules import Verdict, strictest

logger = logging.getLogger(__name__)

# RE2 takes at worst a step for each byte and instruction. This many cannot hold up the event loop.
_INLINE_STEPS = 500_000
_MATCH_WITHIN_S = 10
_MAX_REASON_CHARS = 500


def _compile(source: bytes) -> Any:
    options = re2.Options()
    options.log_errors, options.never_capture = False, True
    return re2.compile(source, options)


class CodeRule(NamedTuple):
    label: str
    action: Action
    pattern: Any

    @classmethod
    def parse(cls, label: str, action: Action, text: str) -> "CodeRule":
        try:
            pattern = _compile(f"(?m){text}".encode())
        except re2.error as error:
            why = error.args[0].decode(errors="replace").replace("(?m)", "")
            raise ValueError(f"{why}. The syntax is RE2's, with no look-around or back-references") from None
        if pattern.programsize > limits.MAX_PATTERN_STEPS:
            raise ValueError("it is too complex. Split it, or use smaller counts in {}")
        return cls(label, action, pattern)


def _any_of(rules: list[CodeRule]) -> Any:
    """One search in place of one for each rule, where the patterns can be joined."""
    sources = [rule.pattern.pattern for rule in rules]
    # \Q would quote the brackets that keep them apart.
    if not any(rb"\Q" in source for source in sources):
        with suppress(re2.error):
            return _compile(b"|".join(b"(?:%b)" % source for source in sources))
    return _compile(b"")


class _Ruling(BaseModel):
    decision: Action
    reason: str | None = None


def check_judge(judge: Judge) -> None:
    parts = urlsplit(judge.url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("it looks like https://judge.example.com/check")


class Guards:
    """One project's. A slow match takes a thread of that project alone."""

    def __init__(self, rules: list[CodeRule], judge: Judge | None) -> None:
        self._rules, self._judge = rules, judge
        self._steps_per_byte = sum(rule.pattern.programsize for rule in rules)
        self._any = _any_of(rules)
        self._thread = ThreadPoolExecutor(1, "guards")

    async def screen(self, text: str, facts: Mapping[str, object]) -> Verdict:
        verdict = await self._by_patterns(text) if self._rules else Verdict("allow")
        if self._judge is None or verdict.action == "deny":
            return verdict
        return strictest([verdict, await _ask(self._judge, {**facts, "code": text})])

    async def _by_patterns(self, text: str) -> Verdict:
        data = text.removeprefix("\ufeff").replace("\r\n", "\n").encode(errors="replace")
        loop = asyncio.get_running_loop()
        deadline, too_slow = loop.time() + _MATCH_WITHIN_S, Verdict("deny", "it took too long to check")

        def match() -> Verdict:
            for rule in self._rules:
                if loop.time() > deadline:
                    return too_slow
                if rule.pattern.search(data):
                    return Verdict(rule.action, f"it matches the project's rule {rule.label}")
            return Verdict("allow")

        if len(data) * self._steps_per_byte <= _INLINE_STEPS:
            return match() if self._any.search(data) else Verdict("allow")
        try:
            return await asyncio.wait_for(loop.run_in_executor(self._thread, match), _MATCH_WITHIN_S)
        except TimeoutError:
            return too_slow


async def _ask(judge: Judge, question: Mapping[str, object]) -> Verdict:
    # It takes a quarter of a second to import, and most servers have no judge.
    import aiohttp

    try:
        async with (
            asyncio.timeout(judge.timeout_s),
            aiohttp.request(
                "POST",
                judge.url,
                data=json.dumps(question),
                headers={"Content-Type": "application/json"},
                allow_redirects=False,
            ) as response,
        ):
            if response.status != 200:
                return _failed(f"it answered HTTP {response.status}")
            answer = b""
            async for chunk in response.content.iter_any():
                if len(answer := answer + chunk) > limits.MAX_JUDGE_ANSWER_BYTES:
                    return _failed("its answer was too long")
        ruling = _Ruling.model_validate_json(answer)
    except TimeoutError:
        return _failed(f"it did not answer in {judge.timeout_s:g} s")
    except ValidationError:
        return _failed("its answer had no decision of allow, approve or deny")
    except (aiohttp.ClientError, OSError, ValueError):
        return _failed("it could not be reached")
    said = (ruling.reason or ruling.decision)[:_MAX_REASON_CHARS].rstrip(".")
    return Verdict(ruling.decision, f"the project's judge said: {said}")


def _failed(why: str) -> Verdict:
    logger.warning("a judge failed, so code was rejected", extra={"why": why})
    return Verdict("deny", f"the project's judge must pass all code, and {why}")
