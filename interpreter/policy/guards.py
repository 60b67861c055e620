"""Checks of code before it runs: by patterns, which catch accidents and are no boundary, and by a judge."""

import asyncio
import json
import logging
from collections.abc import Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import re2
from pydantic import BaseModel, ValidationError

from interpreter.common import limits
from interpreter.models.policy import Action, Judge
from interpreter.policy.egress_rules import Verdict, strictest

logger = logging.getLogger(__name__)

# RE2 takes at worst a step for each byte and instruction. This many cannot hold up the event loop.
_INLINE_STEPS = 500_000
_LOOKUP_THREADS = 4
_MATCH_TIMEOUT_S = 10
_MAX_REASON_CHARS = 500


def _compile(source: bytes) -> Any:
    options = re2.Options()
    options.log_errors, options.never_capture = False, True
    return re2.compile(source, options)


class CodeRule(NamedTuple):
    """A compiled regular expression that denies matching code, or holds it for an approval."""

    label: str
    action: Action
    pattern: Any

    @classmethod
    def parse(cls, label: str, action: Action, text: str) -> "CodeRule":
        """Compile a pattern with RE2, or raise `ValueError` if it is invalid or too complex."""
        try:
            pattern = _compile(f"(?m){text}".encode())
        except re2.error as error:
            reason = error.args[0].decode(errors="replace").replace("(?m)", "")
            raise ValueError(
                f"{reason}. The syntax is RE2's, with no look-around or back-references"
            ) from None
        if pattern.programsize > limits.MAX_PATTERN_STEPS:
            raise ValueError("it is too complex. Split it, or use smaller counts in {}")
        return cls(label, action, pattern)


def _combine(rules: list[CodeRule]) -> Any:
    """Join the rules' patterns, so that one search can rule them all out.

    If they cannot be joined, return a pattern that matches everything.
    """
    sources = [rule.pattern.pattern for rule in rules]
    # \Q would quote the brackets that keep them apart.
    if not any(rb"\Q" in source for source in sources):
        with suppress(re2.error):
            return _compile(b"|".join(b"(?:%b)" % source for source in sources))
    return _compile(b"")


class _JudgeResponse(BaseModel):
    """The JSON that a judge answers with."""

    decision: Action
    reason: str | None = None


def check_judge(judge: Judge) -> None:
    """Raise `ValueError` unless a judge's URL is a valid http or https one."""
    parts = urlsplit(judge.url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("it looks like https://judge.example.com/check")


class Guards:
    """One project's code rules and judge. A slow match takes a thread of that project alone."""

    def __init__(self, rules: list[CodeRule], judge: Judge | None) -> None:
        self._rules, self._judge = rules, judge
        self._steps_per_byte = sum(rule.pattern.programsize for rule in rules)
        self._combined = _combine(rules)
        self._thread = ThreadPoolExecutor(1, "guards")
        self._lookups = ThreadPoolExecutor(_LOOKUP_THREADS, "judge")

    async def screen(self, text: str, facts: Mapping[str, object]) -> Verdict:
        """Return the verdict on code: the patterns', and then the judge's, who is sent `facts` too."""
        verdict = await self._check_patterns(text) if self._rules else Verdict("allow")
        if self._judge is None or verdict.action == "deny":
            return verdict
        return strictest([verdict, await _ask_judge(self._judge, {**facts, "code": text}, self._lookups)])

    async def _check_patterns(self, text: str) -> Verdict:
        data = text.removeprefix("\ufeff").replace("\r\n", "\n").encode(errors="replace")
        loop = asyncio.get_running_loop()
        deadline, too_slow = loop.time() + _MATCH_TIMEOUT_S, Verdict("deny", "it took too long to check")

        def match() -> Verdict:
            for rule in self._rules:
                if loop.time() > deadline:
                    return too_slow
                if rule.pattern.search(data):
                    return Verdict(rule.action, f"it matches the project's rule {rule.label}")
            return Verdict("allow")

        if len(data) * self._steps_per_byte <= _INLINE_STEPS:
            return match() if self._combined.search(data) else Verdict("allow")
        try:
            return await asyncio.wait_for(loop.run_in_executor(self._thread, match), _MATCH_TIMEOUT_S)
        except TimeoutError:
            return too_slow


async def _ask_judge(judge: Judge, payload: Mapping[str, object], lookups: Executor) -> Verdict:
    """Ask a judge for its verdict. Any failure denies the code."""
    # aiohttp takes a quarter of a second to import, and most servers have no judge.
    import aiohttp

    from interpreter.policy.posting import ProjectResolver, post_json

    try:
        body = json.dumps(payload).encode()
        async with post_json(judge.url, body, ProjectResolver(lookups), judge.timeout_s) as response:
            if response.status != 200:
                return _judge_failed(f"it answered HTTP {response.status}")
            answer = b""
            async for chunk in response.content.iter_any():
                if len(answer := answer + chunk) > limits.MAX_JUDGE_ANSWER_BYTES:
                    return _judge_failed("its answer was too long")
        judgement = _JudgeResponse.model_validate_json(answer)
    except TimeoutError:
        return _judge_failed(f"it did not answer in {judge.timeout_s:g} s")
    except ValidationError:
        return _judge_failed("its answer had no decision of allow, approve or deny")
    except (aiohttp.ClientError, OSError, ValueError):
        return _judge_failed("it could not be reached")
    explanation = (judgement.reason or judgement.decision)[:_MAX_REASON_CHARS].rstrip(".")
    return Verdict(judgement.decision, f"the project's judge said: {explanation}")


def _judge_failed(reason: str) -> Verdict:
    logger.warning("a judge failed, so code was rejected", extra={"why": reason})
    return Verdict("deny", f"the project's judge must pass all code, and {reason}")
