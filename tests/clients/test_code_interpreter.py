"""`run_code` of E2B's code interpreter SDK, unmodified. Most tests share one sandbox."""

import asyncio
import base64
import os
import subprocess
import sys

import pytest
from e2b import SandboxException, TimeoutException
from e2b_code_interpreter import Sandbox
from mcp import Client, StdioServerParameters

from harness import PROGRAM, ROOT, TIMEOUT, Server

HOUR = 3600

# Seconds. The first sandbox waits for the template to be built.
CREATE_TIMEOUT = 900

DRAW = "import random, numpy; [random.random(), numpy.random.rand()]"


@pytest.fixture(scope="module")
def server():
    with Server({"memory": "1g"}) as server:
        yield server


@pytest.fixture(scope="module")
def options(server):
    return {**server.sdk, "request_timeout": CREATE_TIMEOUT}


@pytest.fixture(scope="module")
def sandbox(options):
    with Sandbox.create(timeout=HOUR, envs={"COLOR": "blue"}, **options) as made:
        yield made


def run(sandbox, code, **options):
    execution = sandbox.run_code(code, timeout=TIMEOUT, **options)
    assert execution.error is None, execution.error.traceback
    return execution


def printed(sandbox, code, **options):
    return "".join(run(sandbox, code, **options).logs.stdout)


def test_a_context_has_its_own_state_and_folder_until_it_is_restarted_or_removed(sandbox):
    run(sandbox, "place = 'default'")
    context = sandbox.create_code_context(cwd="/data/new")
    in_root = sandbox.create_code_context(cwd="/root", language="bash")
    assert printed(sandbox, "pwd", context=in_root) == "/root\n"
    assert context.id in [each.id for each in sandbox.list_code_contexts()]
    assert sandbox.run_code("place", context=context).error.name == "NameError"
    assert run(sandbox, "import os; place = os.getcwd(); place", context=context).text == "/data/new"
    sandbox.restart_code_context(context)
    assert sandbox.run_code("place", context=context).error.name == "NameError"
    sandbox.remove_code_context(context)
    assert context.id not in [each.id for each in sandbox.list_code_contexts()]
    assert run(sandbox, "place").text == "default"


def test_output_arrives_while_the_cell_runs(sandbox):
    code = "import os, time\nprint('waiting')\nwhile not os.path.exists('/tmp/seen'): time.sleep(0.1)"
    assert printed(sandbox, code, on_stdout=lambda _: sandbox.files.write("/tmp/seen", "")) == "waiting\n"


def test_results_have_json_data_images_and_charts(sandbox):
    assert run(sandbox, "{'a': [1, float('nan')]}").results[0].json == {"a": [1, None]}
    [table] = run(sandbox, "import pandas; pandas.DataFrame({'a': [1, 2]})").results
    assert table.data == {"a": [1, 2]} and "<table" in table.html
    drawing = "import matplotlib.pyplot as plt; plt.bar(['a', 'b'], [3, 4]); plt.show()"
    [figure] = run(sandbox, drawing).results
    assert base64.b64decode(figure.png).startswith(b"\x89PNG")
    assert [(bar.label, bar.value) for bar in figure.chart.elements] == [("a", 3), ("b", 4)]
    assert run(sandbox, "from PIL import Image; Image.new('RGB', (2, 2)).save('/tmp/a.png')").results[0].png


def test_errors_and_the_death_of_a_kernel_are_explained(sandbox):
    error = sandbox.run_code("1 / 0").error
    assert (error.name, error.value) == ("ZeroDivisionError", "division by zero")
    assert "1 / 0" in error.traceback and "\x1b" not in error.traceback
    with pytest.raises(SandboxException, match="python, javascript, bash"):
        sandbox.run_code("1", language="r")
    assert "lack of memory" in sandbox.run_code("kill -KILL $$", language="bash").error.value
    assert printed(sandbox, "echo fresh", language="bash") == "fresh\n"


@pytest.mark.parametrize("language, assign, loop, show", [
    ("python", "kept = 7", "while True: pass", "print(kept)"),
    ("bash", "kept=7", "while :; do sleep 1000; done", "echo $kept"),
    ("javascript", "const kept = await Promise.resolve(7)", "for (;;) {}", "console.log(kept)"),
])
def test_a_timeout_interrupts_the_cell_and_keeps_the_state(sandbox, language, assign, loop, show):
    run(sandbox, assign, language=language)
    with pytest.raises(TimeoutException):
        sandbox.run_code(loop, language=language, timeout=3)
    assert printed(sandbox, show, language=language) == "7\n"


@pytest.mark.parametrize("language, show", [
    ("python", "import os; print(os.environ['COLOR'])"),
    ("bash", "printenv COLOR"),
    ("javascript", "import { env } from 'node:process'; console.log(env.COLOR)"),
])
def test_a_cell_sees_the_variables_of_the_sandbox_and_its_own(sandbox, language, show):
    assert printed(sandbox, show, language=language, envs={"COLOR": "red"}) == "red\n"
    assert printed(sandbox, show, language=language) == "blue\n"


def test_a_pause_and_a_fork_keep_the_state_and_an_explicit_seed(options):
    with Sandbox.create(timeout=HOUR, **options) as original:
        assert run(original, "import random; random.seed(1); kept = 7").execution_count == 1
        run(original, "kept=8", language="bash")
        original.pause()
        assert run(original.connect(timeout=HOUR), "kept").text == "7"
        [fork] = original.fork(timeout=HOUR)
        with fork:
            assert run(fork, "kept").text == "7"
            assert printed(fork, "echo $kept", language="bash") == "8\n"
            ours, theirs = [run(each, DRAW).results[0].json for each in [original, fork]]
            assert ours[0] == theirs[0] and ours[1] != theirs[1]


def test_two_sandboxes_draw_different_random_numbers(options):
    numbers = []
    for _ in range(2):
        with Sandbox.create(timeout=HOUR, **options) as fresh:
            numbers += run(fresh, DRAW).results[0].json
    assert len(set(numbers)) == 4


def run_client(server, *command):
    variables = {**os.environ, **server.client_variables}
    return subprocess.check_output(command, env=variables, text=True, timeout=TIMEOUT)


@pytest.mark.usefixtures("sandbox")
def test_the_javascript_sdk(server):
    script = """require('@e2b/code-interpreter').Sandbox.create().then(async (sandbox) => {
        console.log((await sandbox.runCode('6 * 7')).text)
        await sandbox.kill()
    })"""
    assert run_client(server, "node", "--eval", script) == "42\n"


@pytest.mark.usefixtures("sandbox")
def test_the_example_of_data_analysis(server, tmp_path):
    files = [ROOT / "examples/data-analysis/analyse.py", ROOT / "examples/tool-backend/sales.csv"]
    assert run_client(server, sys.executable, *files, tmp_path / "chart.png") == "north: 3650\nsouth: 3150\n"
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.usefixtures("sandbox")
def test_mcp_returns_charts_and_pictures_as_images_and_reports_progress(server):
    async def converse():
        async def note(progress, *_):
            reports.append(progress)

        variables = {**os.environ, "THAWBOX_HOME": str(server.home)}
        arguments = ["mcp", "--from", "code-interpreter-v1"]
        program = StdioServerParameters(command=PROGRAM, args=arguments, env=variables)
        async with Client(program, read_timeout_seconds=TIMEOUT) as client:
            hints = {tool.name: tool.annotations for tool in (await client.list_tools()).tools}
            assert hints["read_file"].read_only_hint and hints["run_code"].open_world_hint
            code = "from pylab import *; import time; time.sleep(3); plot([1]); print(6)"
            text, chart = (await client.call_tool("run_code", {"code": code}, progress_callback=note)).content
            await client.call_tool("run_code", {"code": "savefig('a.png')"})
            [picture] = (await client.call_tool("read_file", {"path": "a.png"})).content
            assert text.text.startswith("6\n") and chart.mime_type == picture.mime_type == "image/png"
            failed = await client.call_tool("run_code", {"code": "1 / 0"})
            assert failed.is_error and "ZeroDivisionError" in failed.content[0].text

    reports = []
    asyncio.run(converse())
    assert reports
