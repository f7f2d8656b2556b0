//! Real programs on S3 mounts, and what other S3 tools see of them.

use std::process::Command;

use crate::harness::s3::Keys;
use crate::harness::{Host, MIB, Minio, SMALL, Servers, assert_same, eventually, noise, repetitions};

#[test]
fn files_are_plain_objects_and_keep_their_attributes_in_another_sandbox() {
    let host = Host::new();
    let minio = Minio::start(&host);
    let script = "set -e; cd /private
        echo one >note; echo two >>note; sed -i s/one/1/ note
        printf 0123456789 >digits; printf x | dd of=digits bs=1 seek=4 conv=notrunc status=none; truncate -s 7 digits
        mkdir -p empty old/deep; printf '#!/bin/sh\necho ran\n' >old/deep/tool; chmod +x old/deep/tool
        touch -d @86400.5 old/deep/tool; ln -s deep/tool old/link; mv old new
        echo gone >doomed; exec 3<doomed; rm doomed; cat <&3
        echo odd >'a b+c%20 é漢'; mkdir brief; echo x >brief/x; ! rmdir brief; rm -r brief
        ! ln note twin; ! mkfifo pipe; ! touch .thawbox-attributes; ! touch \"$(printf '\\377')\"";
    let first = host.call(&format!("run {SMALL} {}", minio.user("alice"))).sh(script).exits(0);
    first.says("not empty").says("not permitted").says("multibyte");
    assert_eq!(first.text(), "gone\n");
    let requests = Servers::events(&host, "s3");
    for (op, key) in [("write", "note"), ("rename", "old"), ("delete", "doomed"), ("mkdir", "empty")] {
        let key = format!("users/alice/{key}");
        assert!(requests.iter().any(|request| request["op"] == op && request["key"] == key), "{op} {key}");
    }
    let keys = minio.keys("users/alice/");
    let keys: Vec<_> = keys.iter().map(|key| &key[12..]).filter(|key| !key.contains(".thawbox-")).collect();
    assert_eq!(
        keys,
        ["a b+c%20 é漢", "digits", "empty/", "new/", "new/deep/", "new/deep/tool", "new/link", "note"]
    );
    assert_eq!(minio.text("users/alice/note") + &minio.text("users/alice/digits"), "1\ntwo\n0123x56");

    minio.put("orgs/acme/skills/greet", "#!/bin/sh\necho hello\n");
    minio.put("public/1 + 1%.txt", "two\n");
    let script = "set -e; cd /private; ls -A; new/link; stat -c '%a %.1Y' new/deep/tool; test ! -x note
        /shared/skills/greet; cat /public/*";
    assert_eq!(
        host.call(&format!("run {SMALL} {}", minio.user("alice"))).sh(script).succeeds(),
        "a b+c%20 é漢\ndigits\nempty\nnew\nnote\nran\n755 86400.5\nhello\ntwo\n"
    );
}

#[test]
fn git_mappings_and_locks_work_on_a_mount() {
    let host = Host::new();
    let minio = Minio::start(&host);
    let vm = host.create(&minio.user("alice"));
    vm.sh("set -e; git init -q --template= /private/repo; cd /private/repo; echo first >README; git add .
        git -c user.name=Guest -c user.email=guest@example.com commit -qm first");
    let program = "
import fcntl, mmap, zipfile
with open('/private/repo/README', 'r+b') as file, mmap.mmap(file.fileno(), 0) as memory:
    memory[:5] = b'FIRST'
    fcntl.flock(file, fcntl.LOCK_EX)
    try:
        fcntl.flock(open('/private/repo/README'), fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        print('busy')
with zipfile.ZipFile('/private/book.zip', 'w') as book:
    book.writestr('sheet', 'cells')
print(zipfile.ZipFile('/private/book.zip').read('sheet'))
";
    assert_eq!(vm.exec("").python(program).succeeds(), "busy\nb'cells'\n");
    assert_eq!(minio.text("users/alice/repo/README"), "FIRST\n");
    let check = "set -e; cd /private/repo; git fsck --strict; git log --format=%s; git status --porcelain";
    assert_eq!(host.call(&format!("run {}", minio.user("alice"))).sh(check).succeeds(), "first\n M README\n");
}

#[test]
fn a_start_makes_no_request_and_what_others_store_or_copy_in_shows_up() {
    let host = Host::new();
    let minio = Minio::start(&host);
    minio.put("users/alice/implied/note", "first\n");
    let vm = host.create(&format!("{SMALL} {}", minio.user("alice")));
    vm.sh("true");
    assert_eq!(minio.proxy.take().len(), 0);

    assert_eq!(vm.sh("cat /private/implied/note"), "first\n");
    minio.put("users/alice/implied/note", "a longer second\n");
    assert_eq!(vm.sh("cd /private/implied; echo third >>note; cat note"), "a longer second\nthird\n");
    minio.put("users/alice/late", "");
    eventually("the new object is listed", || vm.sh("ls /private") == "implied\nlate\n");
    minio.request(&Keys::root(), "DELETE", "users/alice/late", &[], b"");
    eventually("the removed object is gone", || vm.sh("test -e /private/late; echo $?") == "1\n");
    vm.sh("rm /private/implied/note");
    assert_eq!(minio.keys("users/"), ["users/alice/implied/"]);

    host.write("tree/leaf", "copied\n");
    vm.call("cp tree ID:/private").succeeds();
    vm.call("cp ID:/private/tree back").succeeds();
    assert_eq!(minio.text("users/alice/tree/leaf") + &host.read("back/leaf"), "copied\ncopied\n");
}

#[test]
fn modes_owners_and_times_take_effect_and_nothing_cached_outlasts_a_restore() {
    let host = Host::new();
    let minio = Minio::start(&host);
    for name in &["replaced", "removed", "open"] {
        minio.put(&format!("users/u/{name}"), "old\n");
    }
    host.write("slow.yaml", "s3: { refresh: 1h }");
    let vm = host.create(&format!("{SMALL} --config slow.yaml {}", minio.user("u")));
    let script = "set -e; cd /private; mkdir data; chown 70:71 data; chmod 700 data; (umask 77; : >key)
        setpriv --reuid 70 --regid 71 --clear-groups sh -c 'echo row >data/table'
        touch -d @86400 data; ! touch -d @-5 key
        sync; echo 2 >/proc/sys/vm/drop_caches; stat -c '%a %u:%g' key data/table; stat -c '%a %u:%g %Y' data";
    assert_eq!(vm.exec("-u root").sh(script).succeeds(), "600 1000:1000\n644 70:71\n700 70:71 86400\n");
    vm.exec("").sh("cat /private/data/table").exits(1).says("Permission denied");

    vm.sh("mkfifo ask answer");
    let reader = vm
        .detach("exec 3</private/open; cat /private/* >/dev/null 2>&1; echo >answer; cat ask; head -c 3 <&3");
    vm.sh("cat answer");
    vm.call("pause ID").succeeds();
    for name in &["replaced", "open"] {
        minio.put(&format!("users/u/{name}"), "the new one\n");
    }
    minio.request(&Keys::root(), "DELETE", "users/u/removed", &[], b"");
    vm.call("resume ID").succeeds();
    assert_eq!(vm.sh("cd /private; test ! -e removed && stat -c %s replaced; echo >~/ask"), "12\n");
    vm.attach(reader).exits(1).says("Stale file handle");
}

#[test]
fn a_long_listing_costs_a_request_for_each_page() {
    let host = Host::new();
    let count = repetitions("THAWBOX_TEST_KEYS", 2100) as usize;
    let minio = Minio::start(&host);
    (0..count).for_each(|number| host.write(&format!("public/many/key {number}"), "x"));
    let archive =
        Command::new("tar").current_dir(host.path("")).args(["c", "public"]).output().unwrap().stdout;
    let unpack = ["x-amz-meta-snowball-auto-extract: true"];
    assert_eq!(minio.request(&Keys::root(), "PUT", "archive.tar", &unpack, &archive).0, 200);

    // However slow the guest is, no page grows old.
    host.write("slow.yaml", "s3: { refresh: 1h }");
    let vm = host.create(&format!("{SMALL} --config slow.yaml {}", minio.user("alice")));
    let listing = vm.sh("ls -l /public/many | grep -c ' 1 .* key '");
    assert_eq!(listing, format!("{count}\n"));
    let requests = minio.proxy.take();
    assert!(requests.len() <= count.div_ceil(1000) + 4, "{requests:#?}");
}

#[test]
fn an_object_larger_than_memory_goes_up_in_parts_and_comes_down_in_ranges() {
    let host = Host::new();
    let minio = Minio::start(&host);
    let content = noise("large", 68 * MIB + 5);
    minio.put("public/large", &content);
    let vm = host.create(&format!("{SMALL} {}", minio.user("alice")));
    let middle = vm.exec("").sh("dd if=/public/large bs=1000 skip=50000 count=1 status=none").exits(0);
    assert_same(&middle.stdout, &content[50_000_000..50_001_000]);
    assert!(minio.proxy.take().iter().map(|exchange| exchange.answer_bytes as u64).sum::<u64>() < MIB);

    vm.sh("cp /public/large /private/copy");
    assert_same(&minio.get("users/alice/copy").unwrap(), &content);
    assert_eq!(
        minio.proxy.take().iter().filter(|exchange| exchange.line.contains("/copy?partNumber")).count(),
        9
    );
}
