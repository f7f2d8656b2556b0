//! With records in a real folder.

use std::fs;

use thawbox_state::Home;

use super::*;
use crate::records::FolderRecords;

fn vault_in(home: &tempfile::TempDir) -> Vault {
    let records = FolderRecords::open(&Home::new(home.path())).unwrap();
    Vault::new(Arc::new(records), MasterKey::new("0123456789abcdef0123456789abcdef", "").unwrap())
}

fn value(text: &str) -> SecretUpdate {
    SecretUpdate { value: text.into(), metadata: None }
}

fn header(value: &str) -> Credentials {
    Credentials {
        headers: [("a.example".into(), vec![("a".into(), value.into())])].into(),
        variables: Vec::new(),
    }
}

fn sent(vault: &Vault, tenant: &str, credentials: &Credentials) -> Option<String> {
    vault.resolve(tenant, credentials).headers["a.example"][0].value.clone()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_placeholder_reaches_only_its_tenants_secret_and_a_random_one_only_in_full() {
    let home = tempfile::tempdir().unwrap();
    let vault = vault_in(&home);
    let named = vault.create("red", "Named", value("\u{feff}one\r\n"), false, 9).await.unwrap();
    let random = vault.create("red", "random", value("${e2b.secrets.named}"), true, 9).await.unwrap();
    let both = header(&format!("{} and {}!", named.placeholder(), random.placeholder()));
    assert_eq!(sent(&vault, "red", &both).unwrap(), "one and ${e2b.secrets.named}!");

    let guessed = format!("${{e2b.secrets.v2.{}}}", random.id.trim_start_matches(ID_PREFIX));
    let by_id = format!("${{e2b.secrets.{}}}", named.id);
    for (tenant, text) in [
        ("blue", named.placeholder()),
        ("blue", random.placeholder()),
        ("blue", by_id),
        ("red", "${e2b.secrets.random}".into()),
        ("red", guessed),
    ] {
        assert!(vault.check(tenant, &header(&text)).is_err(), "{text}");
        assert_eq!(sent(&vault, tenant, &header(&text)), None);
    }
    assert!(vault.get("blue", &named.id).is_err() && vault.remove("blue", &named.id).await.is_err());
    let sealed = vault.seal_credentials("red", &both).unwrap();
    assert!(vault.open_credentials("red", Some(&sealed)) == both);
    assert!(vault.open_credentials("blue", Some(&sealed)) == Credentials::default());
}

#[test]
fn the_fixtures_of_a_secret_and_of_a_sandboxs_credentials_are_read() {
    let home = tempfile::tempdir().unwrap();
    let fixture: serde_json::Value = include_str!("../../fixtures/secrets-1.json").parse().unwrap();
    fs::create_dir(home.path().join("records")).unwrap();
    let path = home.path().join("records").join(fixture["name"].as_str().unwrap());
    fs::write(path, fixture["record"].to_string()).unwrap();
    let vault = vault_in(&home);
    let sealed = serde_json::from_value(fixture["credentials"].clone()).unwrap();
    assert_eq!(sent(&vault, "red", &vault.open_credentials("red", Some(&sealed))).unwrap(), "Bearer one");
}
