"""For `scripts/test-cluster --bench`: compares a cluster with one host, and loads its control plane."""

import argparse
import asyncio
import json
import os
import subprocess
import time
from collections import defaultdict
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from statistics import median

from faults import StoreServer, pid_of
from harness import ACCEL, eventually, forget_foreign_variables
from programs import apply, call, get
from release import RED, Pod, Release
from served import figure, run
from simulation import Simulation

SETTINGS = "config.serve.tenants.red.pools.default=1,config.s3.mounts=null"
# Long enough for a pool's refill, and a new guest's first work, to be over.
REST = 1


def timed(function, *arguments, **options):
    began = time.monotonic()
    result = function(*arguments, **options)
    return result, time.monotonic() - began


def report(title, samples):
    print(f"\n{title}, in ms ({ACCEL}){'median':>{70 - len(title) - len(ACCEL)}}{'slowest':>10}")
    for name, times in samples.items():
        print(f"  {name:<68}{median(times) * 1000:>10.1f}{max(times) * 1000:>10.1f}", flush=True)


@contextmanager
def single_host(release):
    """A pod like the release's, but with no cluster."""
    config = json.loads(get("configmap", release.name)["data"]["config.json"])
    del config["serve"]["cluster"]
    apply("ConfigMap", "single", data={"config.json": json.dumps(config)})
    spec = get("deployment", release.name)["spec"]["template"]["spec"]
    next(volume for volume in spec["volumes"] if volume["name"] == "config")["configMap"]["name"] = "single"
    apply("Pod", "single", spec={**spec, "nodeName": "node1", "topologySpreadConstraints": []})
    call("kubectl", "wait", "pod/single", "--for=condition=Ready", "--timeout=240s")
    yield Pod(get("pod", "single"), release.key)
    call("kubectl", "delete", "pod", "single")


def time_starts(title, cases, pods, runs):
    """`cases` has a pod and a key for each name. They take turns, after one round that does not count."""
    creates, outputs = defaultdict(list), defaultdict(list)
    for _ in range(runs + 1):
        for name, (pod, key) in cases.items():
            for each in pods:
                eventually("its pools are full", lambda: figure(each, 'sandboxes{state="pooled"}') == 2)
            time.sleep(REST)
            sandbox, create = timed(pod.create, key=key)
            creates[name].append(create)
            outputs[name].append(create + timed(run, sandbox, "echo")[1])
            sandbox.kill()
    for what, samples in [("the answer to a create", creates), ("a first command's end", outputs)]:
        report(f"{title}: {what}", {name: times[1:] for name, times in samples.items()})


def pool(release, runs):
    first, second = release.spread()
    with single_host(release) as single:
        others = [second.create_here() for _ in range(int(figure(second, "capacity")))]
        cases = {
            "one host": (single, None),
            "a pod with room": (first, None),
            "a full pod, which forwards it": (second, None),
            "the same, for a tenant with a ceiling": (second, RED),
        }
        time_starts("A pool start", cases, [single, first], runs)
        for other in others:
            other.kill()


def idle_sandbox(pod):
    sandbox = pod.create_here()
    run(sandbox, "echo")
    # Until it has its checkpoint.
    time.sleep(12)
    return sandbox


def time_of(event, log):
    return datetime.fromisoformat([line for line in log if line["event"] == event][-1]["time"]).timestamp()


def move(release, runs):
    samples = defaultdict(list)

    def note(name, seconds, sandbox):
        samples[name].append(seconds)
        samples[f"{name}, and a command"].append(seconds + timed(run, sandbox, "echo")[1])

    with single_host(release) as single:
        for _ in range(runs):
            first, second = release.spread()
            sandbox = idle_sandbox(single)
            for name in ["a first pause and a resume on one host", "a second one"]:
                note(name, timed(sandbox.pause)[1] + timed(sandbox.connect)[1], sandbox)
            sandbox.kill()

            sandbox = first.connect(idle_sandbox(second))
            # A new pod would take the CPUs that a real one has on another node.
            call("kubectl", "cordon", first.node, second.node)
            command = ["kubectl", "logs", "--follow", second.name]
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as follower:
                follower.stdout.readline()
                call("kubectl", "delete", "pod", second.name, "--wait=false")
                began = time_of("draining", [json.loads(line) for line in follower.stdout])
            note("a drain, until it runs on the other node", time_of("started", first.log()) - began, sandbox)
            sandbox.kill()
            call("kubectl", "uncordon", first.node, second.node)
    report("Moving an idle sandbox", samples)


def cpu_seconds():
    """Those of the API server and of etcd."""
    fields = [Path(f"/proc/{pid_of(name)}/stat").read_text().split() for name in ["api-server", "etcd"]]
    return sum(int(each[13]) + int(each[14]) for each in fields) / os.sysconf("SC_CLK_TCK")


def resident_mib(pod):
    """That of the pod's server, which is the child of its first process."""
    status = pod.run("sh", "-c", "cat /proc/$(cut -d ' ' -f 1 /proc/1/task/1/children)/status")
    return int(status.partition("RssAnon:")[2].split()[0]) / 1024


async def load(release, runs, servers=50, records=10_000, seconds=20):
    first, second = release.spread()
    sandbox = first.create_here()
    sandbox.pause()
    real_server = next(iter(release.objects("servers").values()))
    simulation = Simulation(release.name, real_server, release.record(sandbox))
    await simulation.add_records(records)
    await simulation.add_servers(servers)
    print(f"\nWith {servers} simulated servers and {records} records, on {os.cpu_count()} CPUs")
    print(f"  a real server holds {await asyncio.to_thread(resident_mib, first):.0f} MiB")
    print("  writers  starts and ends/s  median ms  slowest ms  slowest renewal ms  control plane's CPUs")
    for writers in [0, 1, 16, 64, 256]:
        simulation.renewals.clear()
        before = cpu_seconds()
        starts, _ = await asyncio.gather(simulation.churn(writers, seconds), asyncio.sleep(seconds))
        times = [median(starts or [0]), max(starts or [0]), max(simulation.renewals)]
        row = [writers, len(starts) / seconds, *(1000 * value for value in times)]
        print("  {:>7}{:>19.0f}{:>11.1f}{:>12.0f}{:>20.0f}".format(*row), end="")
        print(f"{(cpu_seconds() - before) / seconds:>22.2f}", flush=True)

    def use():
        time_starts("A pool start", {"a pod with room": (first, None)}, [first], runs)
        listings = [timed(first.request, "GET", "/v2/sandboxes")[1] for _ in range(runs)]
        report("A listing", {"of a tenant with one sandbox": listings})
        assert first.restarts() == second.restarts() == 0

    await asyncio.to_thread(use)


def control_plane(release, runs):
    asyncio.run(load(release, runs))


def main():
    # The last leaves its records behind.
    scenarios = {"pool": (pool, 20), "move": (move, 5), "control-plane": (control_plane, 10)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenario", choices=scenarios, action="append")
    parser.add_argument("--runs", type=int)
    options = parser.parse_args()
    forget_foreign_variables()
    with StoreServer(), Release("bench", "--set", SETTINGS) as release:
        for name, (scenario, runs) in scenarios.items():
            if name in (options.scenario or scenarios):
                scenario(release, options.runs or runs)


if __name__ == "__main__":
    main()
