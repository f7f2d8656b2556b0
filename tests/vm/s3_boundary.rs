//! What keeps one user of an S3 store from another.

use crate::harness::s3::{BUCKET, Keys, elements};
use crate::harness::{Fault, Host, Minio, SMALL, store};

/// The credentials that STS has given for each mount, by its session tag.
fn issued(minio: &Minio) -> Vec<(String, Keys)> {
    let keys = |(request, answer): (String, String)| {
        let [id, secret, token] =
            ["AccessKeyId", "SecretAccessKey", "SessionToken"].map(|name| elements(&answer, name).remove(0));
        let tag = request.split_once("Key=S3Prefix&Tags.member.1.Value=").unwrap().1.replace("%2F", "/");
        (tag, Keys { id, secret, token: Some(token) })
    };
    minio.proxy.take().into_iter().filter_map(|exchange| exchange.sts).map(keys).collect()
}

#[test]
fn the_store_itself_keeps_each_mounts_credentials_to_its_prefix() {
    let host = Host::new();
    let minio = Minio::start(&host);
    let hidden = "users/al/.thawbox-snapshots/blob";
    for key in &["users/al/own", "users/alice/diary", "orgs/acme/rules", hidden] {
        minio.put(key, "x");
    }
    let vm = host.create(&format!("{SMALL} {}", minio.user("al")));
    assert_eq!(vm.sh("ls -A /private; ls /shared"), "own\nrules\n");
    let [(own_tag, own), (shared_tag, shared)] = &issued(&minio)[..] else { panic!("two mounts were used") };
    assert_eq!([own_tag, shared_tag], ["users/al", "orgs/acme"]);

    let copy = |key: &str| format!("x-amz-copy-source: /{BUCKET}/{key}");
    for (keys, method, target, header, status) in [
        (own, "GET", "users/al/own", None, 200),
        (own, "PUT", "users/al/twin", Some(copy("users/al/own")), 200),
        (own, "GET", "?list-type=2&prefix=users%2Fal%2F", None, 200),
        (shared, "GET", "orgs/acme/rules", None, 200),
        (own, "GET", "users/alice/diary", None, 403),
        (own, "PUT", "users/alice/diary", None, 403),
        (own, "DELETE", "users/alice/diary", None, 403),
        (own, "PUT", "users/al/stolen", Some(copy("users/alice/diary")), 403),
        (own, "PUT", "users/alice/planted", Some(copy("users/al/own")), 403),
        (own, "GET", "?list-type=2&prefix=users%2Fal", None, 403),
        (own, "GET", "?list-type=2&prefix=users%2Falice%2F", None, 403),
        (own, "GET", "?list-type=2", None, 403),
        (own, "GET", hidden, None, 403),
        (own, "PUT", "orgs/acme/rules", None, 403),
        (shared, "PUT", "orgs/acme/rules", None, 403),
        (shared, "DELETE", "orgs/acme/rules", None, 403),
    ] {
        let (got, body) = minio.request(keys, method, target, &Vec::from_iter(header.as_deref()), b"");
        assert_eq!(got, status, "{method} {target}: {}", String::from_utf8_lossy(&body));
    }
    host.call(&format!("run {SMALL} {}", minio.user("用户"))).sh("echo x >/private/x").succeeds();
    assert_eq!(minio.text("users/用户/x"), "x\n");
    vm.exec("-u root")
        .sh("mount -o remount,bind,rw /shared && echo x >/shared/rules")
        .exits(2)
        .says("Read-only");
    vm.exec("-u root").sh("rm /shared/rules").exits(1).says("Read-only");
    assert_eq!(minio.text("orgs/acme/rules"), "x");

    vm.sh("echo a-plain-marker >/dev/shm/marker");
    vm.save("used");
    vm.call("pause ID").succeeds();
    let holds = |text: &str| store::any_file_holds(&host.path(""), text);
    assert!(holds("a-plain-marker"));
    assert!(!holds(&own.secret) && !holds(own.token.as_ref().unwrap()) && !holds(&Keys::root().secret));
}

#[test]
fn credentials_are_renewed_before_they_end_and_when_the_store_says_that_they_have() {
    let host = Host::new();
    let minio = Minio::start(&host);
    let vm = host.create(&format!("{SMALL} {}", minio.user("alice")));
    let ending = Fault::Rewrite(|answer| {
        let year = answer.windows(12).position(|text| text == b"<Expiration>").unwrap() + 12;
        answer[year..year + 4].copy_from_slice(b"2001");
    });
    let mut first = Some(ending);
    minio.proxy.inject(move |line| first.take_if(|_| line == "POST /").unwrap_or(Fault::None));
    vm.sh("mkdir /private/a /private/b");
    assert_eq!(issued(&minio).len(), 2);

    let mut first = Some(Fault::Refuse(400, "ExpiredToken"));
    minio.proxy.inject(move |line| first.take_if(|_| line.starts_with("PUT")).unwrap_or(Fault::None));
    vm.sh("mkdir /private/c");
    assert_eq!(issued(&minio).len(), 1);
}

#[test]
fn bad_settings_are_refused_and_a_store_without_sts_takes_an_explicit_one() {
    let host = Host::new();
    let roleless = format!("run {SMALL} --s3-endpoint http://127.0.0.1:1 --s3-bucket {BUCKET} --s3-user");
    host.call(&format!("{roleless} al\x07ice --s3-role r true")).fails("not a valid user id");
    host.call(&format!("{roleless} alice true")).fails("--s3-no-sts");
    host.call(&format!("{roleless} alice --s3-no-sts true")).fails("AWS_ACCESS_KEY_ID");
    host.assert_no_sandboxes();

    let (minio, Keys { id, secret, .. }) = (Minio::start(&Host::new()), Keys::root());
    host.write(
        "credentials",
        format!("[default]\r\naws_access_key_id = {id}\r\naws_secret_access_key={secret}\r\n"),
    );
    let run = |bucket| {
        let mount = format!("--s3-no-sts --s3-mount s3://{bucket}/data/set:/data");
        host.call(&format!("run {SMALL} {} {mount}", minio.endpoint())).sh("echo x >/data/x").finish()
    };
    assert_eq!(
        (run(BUCKET).code(), minio.text("data/set/x"), issued(&minio).len()),
        (Some(0), "x\n".into(), 0)
    );
    run("absent").says("NoSuchBucket").says("Input/output error");
}

#[test]
fn a_snapshot_is_its_users_unless_it_is_published_and_a_fork_only_reads() {
    let host = Host::new();
    let minio = Minio::start(&host);
    minio.put("users/bob/note", "bob's\n");
    let vm = host.create(&format!("{SMALL} {}", minio.user("alice")));
    vm.sh("echo \"alice's\" >/private/note");
    vm.save("own");
    vm.call("snapshot save ID open --publish").succeeds();
    let from =
        |name, options: &str| host.call(&format!("run --from {name} {options}")).sh("cat /private/note");
    from("own", &minio.user("bob")).fails("another S3 user");
    from("own", &minio.user("alice").replace("acme", "rival")).fails("another S3 user or organization");
    from("own", "").fails("another S3 user");
    assert_eq!(from("own", &minio.user("alice")).succeeds(), "alice's\n");
    assert_eq!(from("open", &minio.user("bob")).succeeds(), "bob's\n");
    from("open", "").exits(1).says("No such file");

    let wreck = "sudo mount -o remount,bind,rw /private; ! sudo rm /private/note && cat /private/note";
    assert_eq!(vm.fork("").sh(wreck), "alice's\n");
    vm.fork("--share-writes").sh("echo more >>/private/note");
    assert_eq!(minio.text("users/alice/note"), "alice's\nmore\n");
}
