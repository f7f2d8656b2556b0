use std::fs;

use axum::http::StatusCode;
use tempfile::TempDir;

use super::*;

const STORE: &str =
    "s3: { endpoint: 'http://127.0.0.1:1', bucket: agents, sts: false, quota: 1g, mounts: [MORE] }\n";

/// With the tenants `red` and `default`, and with none of the checks that need this process's environment.
fn tenants(yaml: &str) -> (Tenants, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("serve.yaml");
    let keys = folder.path().join("keys");
    fs::write(&file, yaml).unwrap();
    fs::write(&keys, "\u{feff}red e2b_0123456789abcdef\ndefault e2b_fedcba9876543210").unwrap();
    let node = Node::with_programs_in(folder.path()).unwrap().with_home(&folder.path().join("home")).unwrap();
    let settings = Settings { keys: Some(keys), ..Settings::load(&file).unwrap() };
    let tenants = Tenants::unchecked(&node, Config::load(&file).unwrap(), &settings).unwrap();
    tenants.reload_keys().unwrap();
    (tenants, folder)
}

fn of_user(user: &str) -> SandboxRequest {
    SandboxRequest { user: Some(user.into()), ..SandboxRequest::default() }
}

fn prefixes(tenants: &Tenants, tenant: &str, request: &SandboxRequest) -> Result<Vec<String>, StatusCode> {
    let (spec, _) = tenants.grant(tenant, request).map_err(|error| error.status)?;
    let describe = |mount: &thawbox_api::config::S3Mount| {
        format!("{}{}", mount.prefix, if mount.read_only { ":ro" } else { "" })
    };
    Ok(spec.config().s3.mounts.iter().map(describe).collect())
}

#[test]
fn the_same_user_of_two_tenants_has_two_prefixes() {
    let (tenants, _folder) = tenants(&STORE.replace("MORE", "{ prefix: drop, target: /drop }"));
    let request = SandboxRequest { org: Some("o".into()), ..of_user("u") };
    assert_eq!(
        prefixes(&tenants, DEFAULT, &request).unwrap(),
        ["drop/", "users/u/", "orgs/o/:ro", "public/:ro"]
    );
    assert_eq!(
        prefixes(&tenants, "red", &request).unwrap(),
        ["tenants/red/drop/", "tenants/red/users/u/", "tenants/red/orgs/o/:ro", "public/:ro"]
    );
    assert_eq!(prefixes(&tenants, "red", &SandboxRequest::default()).unwrap(), ["tenants/red/drop/"]);
    assert_eq!(
        prefixes(&tenants, "red", &of_user("../blue")).unwrap()[1],
        "tenants/red/users/..2E..2E..2Fblue/"
    );
    assert_eq!(prefixes(&tenants, "red", &of_user("")), Err(StatusCode::BAD_REQUEST));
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
        prefixes(&tenants, DEFAULT, &SandboxRequest { mounts, ..of_user("u") })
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
        |tenant, request| tenants.grant(tenant, &request).map(drop).map_err(|error| error.status.as_u16());
    let sized = |cpus, memory: u64| SandboxRequest {
        cpus: Some(cpus),
        memory: Some(memory << 20),
        ..SandboxRequest::default()
    };
    let reaching = |rule: &str| SandboxRequest {
        network: NetworkRules { allow: vec![rule.into()], ..NetworkRules::default() },
        ..SandboxRequest::default()
    };
    for (request, as_default, as_red) in [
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
            (status(DEFAULT, request.clone()), status("red", request.clone())),
            (as_default, as_red),
            "{request:?}"
        );
    }
}
