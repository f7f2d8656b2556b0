"""LangChain's deepagents through `langchain-e2b`, judged by LangChain's own suite for sandboxes."""

import deepagents  # noqa: F401 (without it, the suite would skip itself)
import pytest
from e2b import Sandbox
from langchain_e2b import E2BSandbox
from langchain_tests.integration_tests import SandboxIntegrationTests

from harness import TIMEOUT


class TestLangChain(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls, server):
        with Sandbox.create(timeout=3600, request_timeout=TIMEOUT, **server.sdk) as sandbox:
            yield E2BSandbox(sandbox=sandbox)
