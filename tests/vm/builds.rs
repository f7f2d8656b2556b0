//! `thawbox build`, and templates that are saved by hand.

use std::os::unix::fs::symlink;
use std::process::Command;

use crate::harness::{Call, Host, SMALL, Servers, store};

fn build(host: &Host, dockerfile: &str, options: &str) -> Call {
    host.write("context/Dockerfile", dockerfile);
    host.call(&format!("build {SMALL} -t app {options} context"))
}

fn run(host: &Host, script: &str) -> String {
    host.call("run --from app").sh(script).succeeds()
}

const STAGES: &str = r#"ARG BASE=default
FROM $BASE AS tools
ARG WORD=none
COPY <<END /out/word
$WORD
END
FROM scratch AS bare
COPY --from=tools /out/ /
FROM default
USER root
ENV GREETING="hello there" PATH=/app:$PATH
WORKDIR /app
COPY --chown=nobody --chmod=750 src/*.sh ./
COPY src src/
COPY --from=bare /word .
ADD bundle.tar.gz unpacked
RUN --mount=type=bind,source=src,target=/mnt <<END
set -e
ls /mnt >seen
mkdir /run/mine
END
RUN ["touch", "$literal"]
USER nobody
ENTRYPOINT ["greet.sh"]
CMD ["world"]
"#;

#[test]
fn an_ordinary_dockerfile_gives_what_docker_would() {
    let host = Host::new();
    host.write("context/src/greet.sh", "#!/bin/sh\necho $GREETING $1\n");
    host.write("context/src/debug.log", "left out");
    host.write("context/.dockerignore", "**/*.log\n");
    let mut tar = Command::new("tar");
    tar.args(["-czf", "bundle.tar.gz", "src/greet.sh"]).current_dir(host.path("context"));
    assert!(tar.status().unwrap().success());
    build(&host, STAGES, "--build-arg WORD=given").succeeds();

    assert_eq!(host.call("run --from app").succeeds(), "hello there world\n");
    let facts = "id -un; pwd; echo ${WORD-unset}; stat -c '%U %a' greet.sh; cat word seen; \
                 ls -d /run/mine *l src/* unpacked/*/*; ls -A /mnt";
    let wanted = "nobody\n/app\nunset\nnobody 750\ngiven\ngreet.sh\n\
                  $literal\n/run/mine\nsrc/greet.sh\nunpacked/src/greet.sh\n";
    assert_eq!(run(&host, facts), wanted);
}

#[test]
fn only_changed_steps_run_and_a_failed_one_leaves_the_earlier_template() {
    let host = Host::new();
    let steps = |last: &str| format!("FROM default\nCOPY input .\nRUN date +%N >stamp\nRUN {last}\n");
    host.write("context/input", "1");
    build(&host, &steps("echo first >last"), "").succeeds();
    let stamp = run(&host, "cat stamp");
    build(&host, &steps("echo second >last"), "").succeeds();
    build(&host, &steps("echo no $((6 * 7)); exit 3"), "").fails("status 3").says("no 42").says("line 4");
    assert_eq!(run(&host, "cat stamp last"), format!("{stamp}second\n"));

    host.write("context/input", "2");
    build(&host, &steps("echo second >last"), "").succeeds();
    assert_ne!(run(&host, "cat stamp"), stamp);
    let before = store::layers(&host.state("blobs")).len();
    host.call("build --prune").succeeds();
    assert!(store::layers(&host.state("blobs")).len() < before);
    assert_eq!(run(&host, "cat input"), "2");
    host.assert_no_sandboxes();
}

#[test]
fn a_secret_reaches_no_file_and_no_log_and_a_cache_mount_lasts() {
    const SECRET: &str = "0nly-for-the-build";
    let host = Host::new();
    host.write("key", SECRET);
    let steps = |round: u32| {
        format!(
            "FROM default\nUSER root\n\
             RUN --mount=type=secret,id=key --mount=type=secret,id=key,env=KEY --mount=type=cache,target=/kept \
             cat /run/secrets/key && echo $KEY | wc -c >length && echo {round} >>/kept/all && cp /kept/all rounds"
        )
    };
    let outcome = build(&host, &steps(1), "--secret id=key,src=key").exits(0);
    assert!(!String::from_utf8_lossy(&outcome.says("****").stderr).contains(SECRET));
    build(&host, &steps(2), "--secret id=key,src=key").succeeds();
    assert_eq!(run(&host, "cat length rounds; ls -d /run/secrets /kept 2>/dev/null; true"), "19\n1\n2\n");
    assert!(!store::any_file_holds(&host.state(""), SECRET));
}

#[test]
fn nothing_outside_the_context_or_the_rules_is_reached() {
    let host = Host::new();
    host.write("outside", "private");
    host.write("context/inside", "public");
    symlink(host.path("outside"), host.path("context/link")).unwrap();
    host.write("context/Dockerfile", "FROM default");
    host.call("image import app context").fails("thawbox build");
    for source in ["../outside", "link"] {
        build(&host, &format!("FROM default\nCOPY {source} /copy"), "").fails("line 2");
    }
    let refused = build(&host, "FROM default\nRUN echo $((6 * 7))\nONBUILD RUN true", "").fails("line 3");
    assert!(!String::from_utf8_lossy(&refused.says("ONBUILD").stderr).contains("42"));

    host.write("site/file", "fetched");
    let servers = Servers::start(&host);
    let address = format!("api.test:{}", servers.http);
    let fetch = format!("FROM default\nADD --chmod=644 http://{address}/file /fetched");
    build(&host, &fetch, Servers::HOSTS).fails("--allow api.test");
    let rules = format!("{} --allow {address}", Servers::HOSTS);
    build(&host, &fetch, &rules).succeeds();
    assert_eq!(run(&host, &format!("cat /fetched; curl -s {address}/file; true")), "fetched");
    build(&host, &format!("FROM default\nRUN --network=none curl -s {address}/file"), &rules).fails("status");
}

#[test]
fn a_template_starts_with_its_server_running_and_so_does_one_that_is_built_on_it() {
    let host = Host::new();
    host.write("private.yaml", "env: { TOKEN: private }");
    let vm = host.create(&format!("{SMALL} --config private.yaml"));
    let save = |start: &str| {
        vm.call("snapshot save -u nobody -w /tmp -e WHO=me ID base:v1").args([
            "--start",
            start,
            "--ready",
            "test -s /dev/shm/pid",
        ])
    };
    save("echo broken; exit 4").fails("status 4").says("broken");
    save("echo $$ >/dev/shm/pid; exec sleep 1000").succeeds();
    let facts = "kill -0 $(cat /dev/shm/pid) && echo $WHO $(id -un) $(pwd)";
    assert_eq!(host.call("run --from base:v1").sh(facts).succeeds(), "me nobody /tmp\n");

    build(&host, "FROM base:v1\nENV WHO=\"$WHO too\"", "").succeeds();
    assert_eq!(run(&host, facts), "me too nobody /tmp\n");
    assert_eq!(run(&host, "echo $TOKEN"), "private\n");
    host.call("snapshot publish app").succeeds();
    assert_eq!(run(&host, "echo $TOKEN $WHO"), "me too\n");
}
