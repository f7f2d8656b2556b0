use std::fs;

use axum::http::StatusCode;
use tempfile::TempDir;

use super::*;

const STORE: &str =
    "s3: { endpoint: 'http://127.0.0.1:1', bucket: agents, sts: false, quota: 1g, mounts: [MORE] }\n";

/// With the tenants `red` and `default`, and with none of the checks that need this process's environment.
fn tenants(yaml: &str) -> (Tenants, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let (file, keys) = (folder.path().join("serve.yaml"), folder.path().join("keys"));
    fs::write(&file, yaml).unwrap();
    fs::write(&keys, "\u{feff}red e2b_0123456789abcdef\ndefault e2b_fedcba9876543210").unwrap();
    let host = Host::with_programs_in(folder.path()).unwrap().with_home(&folder.path().join("home")).unwrap();
    let (shared, Settings { ceiling, tenants: sections, .. }) =
        (Config::load(&file).unwrap(), Settings::load(&file).unwrap());
    let tenants = Tenants { host, shared, ceiling, sections, keys_file: Some(keys), keys: Mutex::default() };
    tenants.reload_keys().unwrap();
    (tenants, folder)
}

fn of_user(user: &str) -> Wish {
    Wish { user: Some(user.into()), ..Wish::default() }
}

fn prefixes(tenants: &Tenants, tenant: &str, wish: &Wish) -> Result<Vec<String>, StatusCode> {
    let (config, _) = tenants.grant(tenant, wish).map_err(|refusal| refusal.status)?;
    let describe = |mount: &thawbox_sandbox::S3Mount| {
        format!("{}{}", mount.prefix, if mount.read_only { ":ro" } else { "" })
    };
    Ok(config.s3.mounts.iter().map(describe).collect())
}

#[test]
fn the_same_user_of_two_tenants_has_two_prefixes() {
    let (tenants, _folder) = tenants(&STORE.replace("MORE", "{ prefix: drop, target: /drop }"));
    let wish = Wish { org: Some("o".into()), ..of_user("u") };
    assert_eq!(
        prefixes(&tenants, DEFAULT, &wish).unwrap(),
        ["drop/", "users/u/", "orgs/o/:ro", "public/:ro"]
    );
    assert_eq!(
        prefixes(&tenants, "red", &wish).unwrap(),
        ["tenants/red/drop/", "tenants/red/users/u/", "tenants/red/orgs/o/:ro", "public/:ro"]
    );
    assert_eq!(prefixes(&tenants, "red", &Wish::default()).unwrap(), ["tenants/red/drop/"]);
    assert_eq!(prefixes(&tenants, "red", &of_user("../blue")), Err(StatusCode::BAD_REQUEST));
}

#[test]
fn no_id_leads_to_the_folder_of_tenants() {
    let (tenants, _folder) = tenants(&STORE.replace("MORE", "{ prefix: '{user}', target: /private }"));
    assert_eq!(prefixes(&tenants, DEFAULT, &of_user("u")).unwrap()[0], "u/");
    assert_eq!(prefixes(&tenants, DEFAULT, &of_user("tenants")), Err(StatusCode::FORBIDDEN));
}

#[test]
fn mounts_can_be_given_up_and_not_added() {
    let (tenants, _folder) = tenants(&STORE.replace("MORE", ""));
    let only = |mounts: &[&str]| {
        let mounts = Some(mounts.iter().map(ToString::to_string).collect());
        prefixes(&tenants, DEFAULT, &Wish { mounts, ..of_user("u") })
    };
    assert_eq!(only(&["/private:ro"]).unwrap(), ["users/u/:ro"]);
    assert_eq!((only(&["/public"]).unwrap(), only(&[]).unwrap()), (vec!["public/:ro".into()], vec![]));
    for wider in ["/etc", "/public:rw", "/etc:/private"] {
        assert_eq!(only(&[wider]), Err(StatusCode::FORBIDDEN));
    }
}

#[test]
fn size_and_egress_stay_under_the_ceiling() {
    let (tenants, _folder) = tenants(
        "memory: 1g\nnetwork: { egress: { allow: '*.a.example:443' } }\n\
         serve: { tenants: { red: { ceiling: { cpus: 2 }, sandbox: { network: { egress: { allow: 'b.example:443' } } } } } }",
    );
    let status =
        |tenant, wish| tenants.grant(tenant, &wish).map(drop).map_err(|refusal| refusal.status.as_u16());
    let sized = |cpus, memory: u64| Wish { cpus: Some(cpus), memory: Some(memory << 20), ..Wish::default() };
    let reaching = |rule: &str| Wish {
        network: Reach { allow: vec![rule.into()], ..Reach::default() },
        ..Wish::default()
    };
    for (wish, as_default, as_red) in [
        (sized(1, 512), Ok(()), Ok(())),
        (sized(2, 512), Err(403), Ok(())),
        (sized(257, 512), Err(403), Err(403)),
        (sized(1, 2048), Err(403), Err(403)),
        (sized(1, 500), Err(400), Err(400)),
        (reaching("c.a.example"), Ok(()), Ok(())),
        (reaching("b.example"), Err(403), Ok(())),
        (reaching("0.0.0.0/0"), Err(403), Err(403)),
        (reaching("169.254.169.254"), Err(403), Err(403)),
        (reaching("https://b.example"), Err(400), Err(400)),
    ] {
        assert_eq!(
            (status(DEFAULT, wish.clone()), status("red", wish.clone())),
            (as_default, as_red),
            "{wish:?}"
        );
    }
}
