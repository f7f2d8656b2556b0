"""Answers a question about a document. The agent runs here, and only its commands run in a sandbox."""

import argparse
import os
import shlex
import sys
import uuid
from pathlib import Path

import e2b
import httpx
from anthropic import Anthropic
from anthropic.types import MessageParam, ToolParam, ToolResultBlockParam

MODEL = os.environ.get("ANTHROPIC_MODEL", "claude-sonnet-5-6")
REPORT = "/home/user/report.md"
MAX_TURNS = 30
MAX_OUTPUT_CHARACTERS = 20_000
TIMEOUT_SECONDS = 240

BASH: ToolParam = {
    "name": "bash",
    "description": "Runs a command on a Linux computer that has Python 3 and no network.",
    "input_schema": {
        "type": "object",
        "properties": {"command": {"type": "string"}},
        "required": ["command"],
    },
}


class Session:
    """One conversation's sandbox. Every call with the same key leads to the same one."""

    def __init__(self, key: str, user: str, org: str) -> None:
        self._url = f"{os.environ['E2B_API_URL']}/v1/sessions/{key}"
        self._owner = {"user": user, "org": org}

    def warm_up(self) -> None:
        """Returns at once, while the server readies the sandbox."""
        self._send("PUT", {**self._owner, "wait": False})

    def sandbox(self) -> e2b.Sandbox:
        sandbox_id: str = self._send("PUT", {**self._owner, "wait": True}).json()["sandbox_id"]
        return e2b.Sandbox.connect(sandbox_id)

    def end(self) -> None:
        self._send("DELETE")

    def _send(self, method: str, body: object = None) -> httpx.Response:
        headers = {"X-API-Key": os.environ["E2B_API_KEY"]}
        reply = httpx.request(method, self._url, headers=headers, json=body, timeout=TIMEOUT_SECONDS)
        return reply.raise_for_status()


def run(sandbox: e2b.Sandbox, command: str) -> str:
    """Returns what the model is told. A command that fails is news for the model, and no error of ours."""
    print(f"$ {command}", file=sys.stderr)
    result: e2b.CommandResult
    try:
        result = sandbox.commands.run(command, timeout=TIMEOUT_SECONDS)
    except e2b.CommandExitException as failure:
        result = failure
    except e2b.TimeoutException:
        return f"timed out after {TIMEOUT_SECONDS} s"
    return f"{(result.stdout + result.stderr)[-MAX_OUTPUT_CHARACTERS:]}exit status {result.exit_code}"


def converse(session: Session, task: str) -> str:
    """Runs the model's commands until it has no more, and returns its last words."""
    client = Anthropic()
    messages: list[MessageParam] = [{"role": "user", "content": task}]
    for _ in range(MAX_TURNS):
        reply = client.messages.create(model=MODEL, max_tokens=4096, tools=[BASH], messages=messages)
        calls = [block for block in reply.content if block.type == "tool_use"]
        if not calls:
            return "".join(block.text for block in reply.content if block.type == "text")
        # Asking again on each turn keeps the sandbox alive, and needs no state but the session's key.
        sandbox = session.sandbox()
        results: list[ToolResultBlockParam] = []
        for call in calls:
            output = run(sandbox, str(call.input["command"]))
            results.append({"type": "tool_result", "tool_use_id": call.id, "content": output})
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    sys.exit(f"the model has not finished in {MAX_TURNS} turns")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("document", type=Path)
    parser.add_argument("--report", type=Path, default="report.md", help="where to save the report")
    parser.add_argument("--user", default="demo")
    parser.add_argument("--org", default="demo")
    arguments = parser.parse_args()

    session = Session(uuid.uuid4().hex, arguments.user, arguments.org)
    session.warm_up()
    try:
        question = input("What would you like to know? ")
        uploaded = session.sandbox().files.write(arguments.document.name, arguments.document.read_bytes())
        task = f"{question}\n\nThe document is {shlex.quote(uploaded.path)}. Write your report to {REPORT}."
        print(converse(session, task))
        arguments.report.write_bytes(session.sandbox().files.read(REPORT, format="bytes"))
        print(f"The report is in {arguments.report}.")
    finally:
        session.end()


if __name__ == "__main__":
    main()
