//! The default image and kernel serve for real work.

use crate::harness::Host;

const CONCURRENCY: &str = "
import asyncio, multiprocessing, sqlite3, ssl, venv
with multiprocessing.Pool(2) as pool:
    print(sum(pool.map(abs, [-1, -2])))
async def main():
    child = await asyncio.create_subprocess_exec('echo', 'child', stdout=-1)
    print((await child.communicate())[0].decode(), end='')
asyncio.run(main())
database = sqlite3.connect('test.db')
print(database.execute('pragma journal_mode=wal').fetchone()[0])
database.execute('create table t(x)')
";

const LOOPBACK: &str = "
import socket
is_up = lambda name: int(open(f'/sys/class/net/{name}/flags').read(), 16) & 1
for family, name in (socket.AF_INET, 'localhost'), (socket.AF_INET6, '::1'):
    server = socket.create_server((name, 0), family=family)
    socket.create_connection(server.getsockname()[:2]).send(b'x')
    assert server.accept()[0].recv(1) == b'x'
print([name for _, name in socket.if_nameindex() if is_up(name)])
";

const BUILD_WHEEL: &str = r"
import zipfile
with zipfile.ZipFile('greet-1-py3-none-any.whl', 'w') as wheel:
    wheel.writestr('greet.py', 'def main(): print(42)')
    for name, text in {
        'METADATA': 'Metadata-Version: 2.1\nName: greet\nVersion: 1\n',
        'WHEEL': 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n',
        'entry_points.txt': '[console_scripts]\ngreet = greet:main\n',
        'RECORD': '',
    }.items():
        wheel.writestr('greet-1.dist-info/' + name, text)
";

#[test]
fn the_promised_tools_work() {
    let host = Host::new();
    let script = "set -e
        bash -c true; curl --version; apt-get --version; test -s /etc/ssl/certs/ca-certificates.crt
        for tool in file jq less make nano patch rg unzip wget xz zip; do $tool --version || $tool -v; done
        ssh -V; vi --version; ip -V
        git init -q repo; git -C repo commit -q --allow-empty -m first
        git -C repo log --format=%s";
    assert!(host.call("run").sh(script).succeeds().ends_with("\nfirst\n"));
}

#[test]
fn python_has_processes_asyncio_and_sqlite() {
    assert_eq!(Host::new().call("run").python(CONCURRENCY).succeeds(), "3\nchild\nwal\n");
}

#[test]
fn loopback_works_and_the_only_other_interface_leads_to_the_supervisor() {
    assert_eq!(Host::new().call("run").python(LOOPBACK).succeeds(), "['lo', 'out0']\n");
}

#[test]
fn the_user_can_pip_install_and_make_a_virtual_environment() {
    let host = Host::new();
    let vm = host.create("");
    vm.exec("").python(BUILD_WHEEL).succeeds();
    vm.sh("pip install --no-index --disable-pip-version-check greet-*.whl");
    assert_eq!(vm.call("exec ID -- greet").succeeds(), "42\n");
    let script =
        "python3 -m venv --without-pip env && env/bin/python -c 'import ensurepip, sys; print(sys.prefix)'";
    assert_eq!(vm.sh(script), "/home/user/env\n");
}

#[test]
fn the_user_has_sudo_unless_it_is_withheld() {
    let host = Host::new();
    assert_eq!(host.call("run -- sudo -n id -u").succeeds(), "0\n");
    host.write("strict.yaml", "sudo: false\n");
    for options in ["--no-sudo", "--config strict.yaml"] {
        assert_eq!(host.call(&format!("run {options} -- sudo -n id -u")).exits(1).text(), "");
    }
}

#[test]
fn the_kernel_has_what_containers_and_other_sandboxes_use() {
    let host = Host::new();
    assert_eq!(host.call("run -u root").python(include_str!("image/kernel.py")).succeeds(), "all there\n");
}

#[test]
fn the_hosts_file_is_an_ordinary_one_and_each_copy_resolves_its_own_name() {
    let host = Host::new();
    let vm = host.create("");
    vm.sh("sudo sed -i '$a 10.1.2.3 mine' /etc/hosts && sudo sed -i '$a options ndots:1' /etc/resolv.conf");
    let fork = vm.fork("");
    let script = "getent ahostsv4 mine $(hostname) localhost | awk '/STREAM/ { print $1, $3 }' | grep ' .'";
    assert_eq!(fork.sh(script), format!("10.1.2.3 mine\n127.0.1.1 {}\n127.0.0.1 localhost\n", fork.id));
}

#[test]
fn the_image_is_shared_memory_and_not_page_cache() {
    let script = "cached() { set -- $(grep ^Cached: /proc/meminfo); echo $2; }
        before=$(cached); cat /usr/bin/python3 /usr/bin/git >/dev/null; echo $(($(cached) - before))";
    let kibibytes: i64 = Host::new().call("run").sh(script).succeeds().trim_end().parse().unwrap();
    assert!(kibibytes < 1024, "reading the image cached {kibibytes} KiB");
}

#[test]
fn nothing_of_the_hosts_configuration_is_inside() {
    let script = r"
        grep -rils proxy /etc/apt /etc/environment /etc/pip.conf /etc/gitconfig
        grep -rhoE 'https?://[^/ ]+' /etc/apt/sources.list* | grep -v '\.debian\.org$'
        grep -vE '^(#|$|nameserver 198\.18\.0\.2$)' /etc/resolv.conf
        grep -vE '^(#|$|127\.|::1)' /etc/hosts
        find /usr/local/share/ca-certificates /etc/apt/auth.conf* /root/.ssh -type f
        ls /home";
    assert_eq!(Host::new().call("run -u root").sh(script).succeeds(), "user\n");
}
