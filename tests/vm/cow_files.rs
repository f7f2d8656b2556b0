//! A copy-on-write volume as the guest sees it, while the host goes on changing the source.

use std::fs;

use crate::harness::Host;
use crate::volumes::git;

/// Saves a file as editors and git do.
fn replace(host: &Host, path: &str, content: &str) {
    host.write("draft", content);
    fs::rename(host.path("draft"), host.path(path)).unwrap();
}

#[test]
fn untouched_files_follow_the_host_also_across_a_pause() {
    let host = Host::new();
    for name in &["saved", "rewritten", "removed", "own"] {
        host.write(&format!("source/{name}"), "old\n");
    }
    host.write("single", "old\n");
    let vm = host.create("-v source:/source:cow -v single:/single:cow");
    let read = "cd /source; cat saved rewritten added removed own /single 2>/dev/null; ls";
    vm.sh(&format!("echo guest >>/source/own; {read}"));

    for path in &["source/saved", "source/own", "single"] {
        replace(&host, path, "replaced\n");
    }
    host.write("source/rewritten", "longer than before\n");
    host.write("source/added", "added\n");
    fs::remove_file(host.path("source/removed")).unwrap();
    let expected =
        "replaced\nlonger than before\nadded\nold\nguest\nreplaced\nadded\nown\nrewritten\nsaved\n";
    assert_eq!(vm.sh(read), expected);

    // The loop keeps the names cached until the pause. A mapping never checks its pages.
    vm.detach("while :; do [ -s /source/saved -a -e /source/added ]; sleep 0.05; done");
    vm.sh("mkfifo /tmp/page /tmp/again");
    let mapper = "import mmap; file = open('/source/rewritten'); pages = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
for name in 'page', 'again': pipe = open('/tmp/' + name, 'wb', 0); pipe.write(pages[:6]); pipe.close()";
    vm.detach(&format!("python3 -c \"{mapper}\""));
    assert_eq!(vm.sh("cat /tmp/page"), "longer");
    vm.call("pause ID").succeeds();
    replace(&host, "source/saved", "");
    fs::remove_file(host.path("source/added")).unwrap();
    host.write("source/rewritten", "LONGER than before\n");
    vm.call("resume ID").succeeds();
    vm.sh("cd /source; [ ! -s saved -a ! -e added ] && echo more >>/single");
    assert_eq!(vm.sh("cat /tmp/again"), "LONGER");
    assert_eq!(host.read("single"), "replaced\n");
    assert!(vm.call("diff ID /single").succeeds().ends_with(" replaced\n+more\n"));
}

#[test]
fn files_behave_as_on_a_disk() {
    let host = Host::new();
    for name in &["log", "linked", "mapped", "a/inner/file", "b/file"] {
        host.write(&format!("source/{name}"), "old\n");
    }
    let vm = host.create("-v source:/source:cow");
    let program = r#"
import ctypes, errno, fcntl, mmap, os, shutil, socket, stat, subprocess
os.chdir('/source')
def fails(code, call, *arguments):
    try: call(*arguments)
    except OSError as error: assert error.errno == code, error
    else: raise AssertionError(call)

reader, number = open('log'), os.stat('log').st_ino
fcntl.flock(reader, fcntl.LOCK_SH)
with open('log', 'a') as writer:
    writer.write('new\n')
    fails(errno.EAGAIN, fcntl.flock, writer, fcntl.LOCK_EX | fcntl.LOCK_NB)
assert (reader.read(), os.stat('log').st_ino) == ('old\nnew\n', number)

os.link('linked', 'twin')
open('twin', 'w').write('both')
assert open('linked').read() == 'both' and os.path.samefile('linked', 'twin') and os.stat('twin').st_nlink == 2

with open('mapped', 'r+b') as file, mmap.mmap(file.fileno(), 0) as pages:
    pages[:3] = b'new'
    assert open('mapped').read() == 'new\n'
    os.unlink('mapped')
    file.truncate(2)
    assert os.fstat(file.fileno()).st_size == 2 and open(f'/proc/self/fd/{file.fileno()}').read() == 'ne'

fails(errno.ENOTEMPTY, os.rename, 'a', 'b')
inside = os.open('a/inner', os.O_RDONLY)
assert ctypes.CDLL(None).renameat2(-100, b'a', -100, b'b', 2) == 0
assert (os.listdir('a'), os.listdir('b'), os.listdir(inside)) == (['file'], ['inner'], ['file'])

os.symlink('log', 'link'); os.utime('link', ns=(1, -1500000000), follow_symlinks=False)
assert os.lstat('link').st_mtime_ns == -1500000000 != os.stat('log').st_mtime_ns
os.mkfifo('fifo'); socket.socket(socket.AF_UNIX).bind('socket')
assert stat.S_ISFIFO(os.stat('fifo').st_mode) and os.stat('socket').st_uid == os.getuid()
pipe = os.open('fifo', os.O_RDWR); os.mkdir('gone'); folder = os.open('gone', os.O_RDONLY)
os.unlink('fifo'); os.rmdir('gone')
assert (os.fstat(pipe).st_nlink, os.fstat(folder).st_nlink, os.listdir(folder)) == (0, 0, [])
shutil.copy('/bin/true', 'program'); subprocess.run('./program', check=True)
os.chmod('a/file', 0o444); fails(errno.EACCES, open, 'a/file', 'w')
os.mkdir('many')
for index in range(200): open(f'many/{index:040}', 'w').close()
assert len(set(os.listdir('many'))) == 200
shutil.rmtree('many')
"#;
    vm.exec("").python(program).succeeds();
    assert_eq!(
        ["log", "linked", "mapped", "a/inner/file"].map(|name| host.read(&format!("source/{name}"))),
        ["old\n"; 4]
    );
    assert_eq!(fs::read_dir(host.path("source")).unwrap().count(), 5);
}

#[test]
fn the_guests_git_follows_the_hosts_commits_until_it_has_its_own() {
    let host = Host::new();
    let log = "git -C /repo log --format=%s";
    host.write("repo/note", "first\n");
    let repo = host.path("repo");
    for words in ["init -q --template=", "add .", "commit -qm first", "pack-refs --all"] {
        git(&repo, words);
    }
    let vm = host.create("-v repo:/repo:cow");
    assert_eq!(vm.sh(&format!("git -C /repo status --short; {log}")), "first\n");

    replace(&host, "repo/note", "the second\n");
    for words in ["commit -qam second", "gc -q"] {
        git(&repo, words);
    }
    assert_eq!(vm.sh(&format!("git -C /repo status --short; {log}")), "second\nfirst\n");

    vm.sh("cd /repo; echo guest >own; git add own");
    host.write("repo/other", "third\n");
    for words in ["add other", "commit -qm third"] {
        git(&repo, words);
    }
    let commit = "git -c user.name=Guest -c user.email=guest@example.com commit -qm guest";
    let shown = vm
        .sh(&format!("cd /repo; {commit}; git fsck --no-dangling; {log}; git show --format= --name-status"));
    assert_eq!(shown, "guest\nsecond\nfirst\nA\town\n");
}
