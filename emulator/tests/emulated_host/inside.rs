//! What programs find in the unconfined host.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::thread;
use std::time::SystemTime;

use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use tempfile::TempDir;
use thawbox_emulator::{SCRATCH_FOLDER, immutable_path};
use thawbox_guest_protocol::agent::{FailureKind, Input, Op, Reply, Status};
use thawbox_protocol::message::{receive, send};

use crate::host::{Host, Outcome, finish};

crate::tests![
    it_has_kvm_with_nested_paging_and_userfaultfd,
    a_command_has_stdio_and_an_exit_status,
    its_init_refuses_what_only_a_sandbox_serves_and_names_a_missing_program,
    its_clock_is_the_real_one,
    changes_are_seen_at_once_on_both_sides,
    a_mapped_file_can_be_written,
    more_commands_can_run_than_there_are_mounts_for,
    a_rebuilt_program_is_fresh,
    a_rebuilt_program_is_fresh_while_the_old_one_runs,
    an_immutable_file_is_read_through_links_and_cannot_be_written,
    the_scratch_disk_holds_huge_sparse_files,
    a_spliced_program_echoes_megabytes_and_sees_the_end_of_its_input,
    a_vanished_client_ends_a_spliced_program_that_is_not_reading,
];

/// Not the usual temporary folder, which may be under `/dev`.
fn folder() -> TempDir {
    TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

fn splice(host: &Host, program: &Path) -> UnixStream {
    let (stream, reply) =
        host.request(Op::Splice { program: program.as_os_str().as_encoded_bytes().to_vec().into() });
    assert_eq!(reply, Reply::Done);
    stream
}

fn it_has_kvm_with_nested_paging_and_userfaultfd(host: &Host) {
    let script = "true <>/dev/kvm <>/dev/userfaultfd
        cat /sys/module/kvm_amd/parameters/npt $1/clocksource0/current_clocksource";
    let answer = host.sh(script, "/sys/devices/system/clocksource".as_ref());
    assert!(answer.starts_with("Y\ntsc"), "{answer}");
}

fn a_command_has_stdio_and_an_exit_status(host: &Host) {
    let mut stream = host.start("cat; echo trouble >&2; exit 7", "".as_ref());
    send(&mut stream, &Input::Stdin(b"in\0\xff".to_vec().into())).unwrap();
    send(&mut stream, &Input::CloseStdin).unwrap();
    let expected =
        Outcome { status: Status::Code(7), stdout: b"in\0\xff".into(), stderr: b"trouble\n".into() };
    assert_eq!(finish(stream), expected);
}

fn its_init_refuses_what_only_a_sandbox_serves_and_names_a_missing_program(host: &Host) {
    let failure = |op| match host.request(op).1 {
        Reply::Failed(failure) => failure,
        reply => panic!("unexpected {reply:?}"),
    };
    assert_eq!(failure(Op::Freeze).kind, FailureKind::Unsupported);
    let message = failure(Op::Splice { program: b"/no/such/program".to_vec().into() }).message;
    assert!(message.starts_with("cannot run /no/such/program: No such file"), "{message}");
}

fn its_clock_is_the_real_one(host: &Host) {
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let before = now();
    let answer = host.sh("date +%s", "".as_ref());
    let after = now();
    // It lags by however long the message that set it was under way.
    assert!((before - 10..=after + 1).contains(&answer.trim().parse().unwrap()), "{before} {answer}");
}

fn changes_are_seen_at_once_on_both_sides(host: &Host) {
    let folder = folder();
    let note = folder.path().join("note");
    assert_eq!(host.sh(r#"cat "$1" || echo missing"#, &note), "missing\n");
    fs::write(&note, "one").unwrap();

    let mut holder = host.start(r#"exec 3<"$1"; cat "$1"; read never"#, &note);
    assert!(matches!(receive(&mut holder).unwrap(), Reply::Output(_, text) if text[..] == *b"one"));
    for text in ["two", "something longer", "x"] {
        fs::write(&note, text).unwrap();
        assert_eq!(host.sh(r#"cat "$1""#, &note), text);
    }
    host.sh(r#"printf yz >>"$1""#, &note);
    assert_eq!(fs::read_to_string(&note).unwrap(), "xyz");
}

fn a_mapped_file_can_be_written(host: &Host) {
    let folder = folder();
    let file = folder.path().join("mapped");
    fs::write(&file, "old text").unwrap();
    let program = std::env::current_exe().unwrap();
    symlink(program, folder.path().join("program")).unwrap();
    host.sh(&format!(r#"cd "$1"; ./program {MAP_FLAG} mapped"#), folder.path());
    assert_eq!(fs::read_to_string(file).unwrap(), "new text");
}

/// Makes this program call [`write_through_a_mapping`].
pub const MAP_FLAG: &str = "--map";

#[allow(unsafe_code, reason = "it tests mmap")]
pub fn write_through_a_mapping(path: &Path) {
    let file = File::options().read(true).write(true).open(path).unwrap();
    // SAFETY: the mapping is new, nothing else changes the file, and the file has the bytes written.
    unsafe {
        let start = mmap(std::ptr::null_mut(), 3, ProtFlags::WRITE, MapFlags::SHARED, file, 0).unwrap();
        start.cast::<[u8; 3]>().write(*b"new");
        munmap(start, 3).unwrap();
    }
}

fn more_commands_can_run_than_there_are_mounts_for(host: &Host) {
    let commands: Vec<_> = (0..16).map(|_| host.start("read never || echo done", "".as_ref())).collect();
    for mut command in commands {
        send(&mut command, &Input::CloseStdin).unwrap();
        assert_eq!(finish(command).stdout, b"done\n");
    }
}

/// Replaces `program` as a linker does.
fn rebuild(program: &Path, source: &str) {
    let _ = fs::remove_file(program);
    fs::copy(source, program).unwrap();
}

fn a_rebuilt_program_is_fresh(host: &Host) {
    let folder = folder();
    let program = folder.path().join("program");
    for (source, output) in
        [("/bin/echo", "a/b\n"), ("/usr/bin/basename", "b\n"), ("/usr/bin/dirname", "a\n")]
    {
        rebuild(&program, source);
        assert_eq!(host.sh(r#""$1" a/b"#, &program), output);
    }
}

fn a_rebuilt_program_is_fresh_while_the_old_one_runs(host: &Host) {
    let folder = folder();
    let program = folder.path().join("program");
    rebuild(&program, "/bin/cat");
    let mut old = host.start(r#""$1""#, &program);
    send(&mut old, &Input::Stdin(b"running".to_vec().into())).unwrap();
    assert!(matches!(receive(&mut old).unwrap(), Reply::Output(..)));

    rebuild(&program, "/bin/echo");
    assert_eq!(host.sh(r#""$1" new"#, &program), "new\n");
    send(&mut old, &Input::Stdin(b"old".to_vec().into())).unwrap();
    send(&mut old, &Input::CloseStdin).unwrap();
    assert_eq!(finish(old), Outcome { status: Status::Code(0), stdout: b"old".into(), stderr: Vec::new() });
}

fn an_immutable_file_is_read_through_links_and_cannot_be_written(host: &Host) {
    let folder = folder();
    let file = folder.path().join("file");
    let link = folder.path().join("link");
    fs::write(&file, "fixed\n").unwrap();
    symlink(&file, &link).unwrap();
    let script = r#"cat "$1"; (echo changed >"$1") || echo refused"#;
    assert_eq!(host.sh(script, &immutable_path(&link)), "fixed\nrefused\n");
}

fn the_scratch_disk_holds_huge_sparse_files(host: &Host) {
    let script =
        "cd $1; truncate -s 1T disk; echo data >>disk; sync disk; tail -c 5 disk; rm disk; stat -fc %T .";
    assert_eq!(host.sh(script, SCRATCH_FOLDER.as_ref()), "data\next2/ext3\n");
}

fn a_spliced_program_echoes_megabytes_and_sees_the_end_of_its_input(host: &Host) {
    let stream = splice(host, "/bin/cat".as_ref());
    let mut data = Vec::new();
    File::open("/dev/urandom").unwrap().take(16 << 20).read_to_end(&mut data).unwrap();
    let mut echoed = Vec::new();
    thread::scope(|scope| {
        scope.spawn(|| (&stream).write_all(&data).and_then(|()| stream.shutdown(Shutdown::Write)).unwrap());
        (&stream).read_to_end(&mut echoed).unwrap();
    });
    assert!(echoed == data, "{} bytes came back", echoed.len());
}

fn a_vanished_client_ends_a_spliced_program_that_is_not_reading(host: &Host) {
    let folder = folder();
    let program = folder.path().join("chatter");
    fs::write(&program, "#!/bin/sh\nprintf '%10d' $$\nexec yes\n").unwrap();
    fs::set_permissions(&program, fs::Permissions::from_mode(0o755)).unwrap();
    let mut stream = splice(host, &program);
    let mut pid = [0; 10];
    stream.read_exact(&mut pid).unwrap();
    let pid = Path::new(str::from_utf8(&pid).unwrap().trim());

    // Both directions fill up, which holds up no other connection.
    stream.set_nonblocking(true).unwrap();
    for _ in 0..5 {
        while stream.write(&[0; 1 << 16]).is_ok() {}
        assert_eq!(host.request(Op::Ping).1, Reply::Done);
    }
    // Stopped, it cannot notice the end of its connection.
    host.sh("kill -STOP $1", pid);
    drop(stream);
    host.sh("tail --pid=$1 -s 0.1 -f /dev/null", pid);
}
