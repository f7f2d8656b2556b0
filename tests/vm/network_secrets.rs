//! Inspection, and keys that a guest can use but not see.

use crate::harness::servers::TOKEN;
use crate::harness::{Host, SMALL, Servers, eventually, store};
use crate::volumes::git;

#[test]
fn a_secret_reaches_only_its_destination_over_tls_and_is_nowhere_in_the_sandbox() {
    let host = Host::new();
    let Servers { http, https, .. } = &Servers::start(&host);
    host.write(
        "secret.yaml",
        format!(
            "secrets: [{{ env: TOKEN, hosts: ['api.test:{https}', 'api.test:{http}'] }}]\nnetwork:
              roots: [site/root.pem]
              egress: {{ allow: [{{ host: 'other.test:{https}', inspect: true }}], deny: '*' }}"
        ),
    );
    let vm = host.create(&format!("--config secret.yaml {}", Servers::HOSTS));
    let placeholder = vm.sh("printf %s $TOKEN");
    let send =
        |url: String| vm.sh(&format!("curl -fsS -H \"Authorization: Bearer $TOKEN\" {url}/digest?$TOKEN"));
    send(format!("https://api.test:{https}"));
    send(format!("http://api.test:{http}"));
    send(format!("https://other.test:{https}"));
    let seen = [TOKEN, &placeholder, &placeholder].map(|key| format!("/digest?{placeholder} Bearer {key}\n"));
    assert_eq!(host.read("site/seen"), seen.concat());
    std::fs::remove_file(host.path("site/seen")).unwrap();

    vm.sh(&format!(
        "set -e; git init -q --template= -b main work; cd work
        git -c user.name=Guest -c user.email=guest@example.com commit -q --allow-empty -m pushed
        git push -q https://agent:$TOKEN@api.test:{https}/repo.git main"
    ));
    assert_eq!(git(&host.path("site/repo.git"), "log --format=%s main"), "pushed\n");

    // A stand-in for certifi, which names a bundle of its own.
    vm.sh("mkdir certifi; echo 'from .core import where' >certifi/__init__.py; echo 'where = lambda: \"/none\"' >certifi/core.py");
    let program = format!(
        "
import certifi, ssl, sys, urllib.request
context = ssl.create_default_context(cafile=certifi.where())
print('ready', flush=True)
open('go').read()
events = urllib.request.urlopen('https://api.test:{https}/events', context=context)
print(events.readline())
urllib.request.urlopen('https://api.test:{https}/release')
print(events.read())
"
    );
    vm.sh("mkfifo go");
    let pid = vm.exec("-d").python(&program).succeeds().trim_end().parse().unwrap();
    vm.attach(pid).start().prints("ready");
    vm.save("keyed");
    vm.call("pause ID").succeeds();
    assert!(store::any_file_holds(&host.state(""), &placeholder));
    assert!(!store::any_file_holds(&host.state(""), TOKEN));
    assert!(!store::any_file_holds(&host.state("snapshots"), "PRIVATE KEY"));
    vm.call("resume ID").succeeds();
    vm.sh(": >go");
    assert!(vm.attach(pid).succeeds().ends_with("b'data: first\\n'\nb'\\ndata: second\\n\\n'\n"));
    let is_logged = |event: &serde_json::Value| event["path"] == "/events" && event["status"] == 200;
    eventually("the request is logged", || Servers::events(&host, "request").iter().any(is_logged));
}

#[test]
fn a_server_that_cannot_be_verified_is_sent_nothing() {
    let host = Host::new();
    let Servers { https, .. } = &Servers::start(&host);
    let hosts = format!("{} --add-host impostor.test:127.0.0.1", Servers::HOSTS);
    for (name, roots) in [("api.test", ""), ("impostor.test", "--root-ca site/root.pem")] {
        let run = host.call(&format!("run {SMALL} {hosts} {roots} --secret TOKEN@{name}:{https}"));
        let script = format!("curl -sk -H \"Authorization: $TOKEN\" https://{name}:{https}/");
        run.sh(&script).exits(35).says("TLS with the server failed");
    }
    assert_eq!(host.read("site/seen"), "");
}
