//! What a command is given, and how its end is reported.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use crate::harness::Host;

#[test]
fn arguments_arrive_untouched() {
    let host = Host::new();
    let arguments: [&[u8]; 6] = [b"two words", b"", b"$HOME *", b"--help", b"line\nbreak", b"\xff\xfe"];
    let outcome = host.call("run -- printf [%s]").args(arguments.map(OsStr::from_bytes)).exits(0);
    assert_eq!(outcome.stdout, b"[two words][][$HOME *][--help][line\nbreak][\xff\xfe]");
}

#[test]
fn a_command_gets_the_variables_folder_and_user_that_it_is_given() {
    let host = Host::new();
    let vm = host.create("");
    let script = r#"echo "$(id -u) $USER $HOME $PWD $A $B""#;
    assert_eq!(vm.sh(script), "1000 user /home/user /home/user  \n");
    let chosen = host.call("exec -u root -w /etc -e A=1 -e A=2=3").args(["-e", "B=b c", &vm.id]);
    assert_eq!(chosen.sh(script).succeeds(), "0 root /root /etc 2=3 b c\n");
    assert_eq!(vm.exec("-u 1234:5678").sh("id -u; id -g").succeeds(), "1234\n5678\n");

    vm.exec("-u nobody-here").sh("true").fails("nobody-here");
    vm.exec("-w /no/folder").sh("true").fails("/no/folder");
}

#[test]
fn the_callers_variables_stay_outside() {
    let host = Host::new();
    let variables = host.call("run -- env").env("PRIVATE_TOKEN", "hunter2").succeeds();
    assert!(!variables.contains("hunter2") && !variables.contains("THAWBOX_HOME"), "{variables}");
}

#[test]
fn the_exit_status_and_the_report_tell_how_a_command_ended() {
    let host = Host::new();
    let vm = host.create("");
    for (options, script, code, reason) in [
        ("", "true", 0, "exited"),
        ("", "exit 255", 255, "exited"),
        ("", "exit 137", 137, "exited"),
        ("", "kill -TERM $$", 143, "signal"),
        ("", "kill -KILL $$", 137, "signal"),
        ("--timeout 1s", "sleep 1000", 124, "timeout"),
        ("--timeout 10m", "exit 124", 124, "exited"),
    ] {
        vm.exec(&format!("--report r {options}")).sh(script).exits(code);
        let report = host.json("r");
        assert!(report["exit_code"] == code && report["reason"] == reason, "{script}: {report}");
    }
}

#[test]
fn a_program_that_cannot_run_is_named() {
    let host = Host::new();
    let vm = host.create("");
    vm.call("exec ID -- no-such-program").exits(127).says("no-such-program");
    vm.call("exec ID -- /no/such/program").exits(127).says("/no/such/program");
    vm.call("exec ID -- /etc/passwd").exits(126).says("/etc/passwd");
    vm.call("exec ID -- /tmp").exits(126).says("/tmp");
    vm.call("exec -d ID -- no-such-program").exits(127);
    vm.call("rm ID").succeeds();

    host.call("run -- no-such-program").exits(127).says("no-such-program");
    host.assert_no_sandboxes();
}

#[test]
fn many_commands_run_at_once() {
    const COUNT: usize = 24;
    let host = Host::new();
    let vm = host.create("");
    let start = |number| {
        let script = format!("echo {number}; sleep 1000; exit {number}");
        vm.exec("").sh(&script).start()
    };
    let commands: Vec<_> = (0..COUNT).map(start).collect();
    vm.await_processes("sleep", COUNT);
    vm.sh("pkill -x sleep");
    for (number, command) in commands.into_iter().enumerate() {
        assert_eq!(command.exits(number as i32).text(), format!("{number}\n"));
    }
}
