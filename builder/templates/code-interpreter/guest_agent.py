"""Asks the guest agent for the sandbox's variables and for its blocked connections."""

import asyncio
import http.client
import json
import time
from dataclasses import dataclass
from typing import Any

TIMEOUT_SECONDS = 30


class GuestAgentError(Exception):
    pass


@dataclass
class GuestAgent:
    port: int

    async def variables(self) -> dict[str, str]:
        answer = await asyncio.to_thread(self._get, "/envs")
        if not isinstance(answer, dict) or not all(isinstance(value, str) for value in answer.values()):
            raise GuestAgentError("the guest agent's answer to /envs is not a map of strings")
        return answer

    async def blocked_since(self, start: float) -> list[str]:
        """`start` is a `time.monotonic()`. The list only explains another error, so a failure gives none."""
        try:
            blocked = await asyncio.to_thread(self._get, "/blocked")
            limit_ms = (time.monotonic() - start) * 1000
            return list(dict.fromkeys(each["destination"] for each in blocked if each["age_ms"] <= limit_ms))
        except (GuestAgentError, KeyError, TypeError):
            return []

    def _get(self, path: str) -> Any:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_SECONDS)
        try:
            connection.request("GET", path, headers={"Connection": "close"})
            response = connection.getresponse()
            if response.status != 200:
                raise ValueError(f"status {response.status}")
            return json.loads(response.read())
        except (OSError, ValueError, http.client.HTTPException) as cause:
            message = f"the guest agent did not answer GET {path} on port {self.port}: {cause}"
            raise GuestAgentError(message) from cause
        finally:
            connection.close()
