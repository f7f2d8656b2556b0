//! Pulls through mocks that ask for credentials, and then redirect to a real registry.

use std::fs;

use serde_json::{Value, json};

use crate::fixtures::Workshop;
use crate::servers::{Mock, Registry, assert_says, is_puller, pull_with, redirect, reply};

/// `ann:secret`.
const AUTH: &str = "YW5uOnNlY3JldA==";
const SCOPE: &str = "scope=repository%3Ateam%2Fapp%3Apull&service=the+gate";

fn configure(shop: &Workshop, folder: &str, config: Value) {
    fs::create_dir_all(shop.path(folder)).unwrap();
    fs::write(shop.path(folder).join("config.json"), config.to_string()).unwrap();
}

/// Each token is good for two requests, and the layers, which are fetched at once, share one.
fn token_gate(behind: &str, is_public: bool) -> Mock {
    let behind = behind.to_owned();
    let mut served = 0;
    Mock::start(move |request| {
        let token = format!("token-{}", served / 2);
        let has_password = request.authorization == format!("Basic {AUTH}");
        if request.target == format!("/token?{SCOPE}") && (is_public || has_password) {
            reply("200 OK", json!({ "token": token }).to_string())
        } else if request.body
            == format!("{SCOPE}&grant_type=refresh_token&refresh_token=r%2B1&client_id=thawbox")
        {
            reply("200 OK", json!({ "access_token": token }).to_string())
        } else if request.authorization == format!("Bearer {token}") {
            served += 1;
            redirect(&behind, request)
        } else {
            let challenge = format!("Bearer realm=\"http://{}/token\",service=\"the gate\"", request.host);
            reply(&format!("401 No\nWWW-Authenticate: {challenge}"), "")
        }
    })
}

#[test]
fn tokens_are_fetched_with_each_kind_of_stored_credentials() {
    if is_puller() {
        return;
    }
    let shop = Workshop::with_sample();
    let registry = Registry::start(&shop);
    let public = token_gate(&registry.address, true);
    let private = token_gate(&registry.address, false);
    let host = private.address.as_str();
    assert_says(&pull_with(&shop, &public.address, &[]), "pulled");
    assert_says(&pull_with(&shop, host, &[]), "docker login");

    let reply = json!({ "Username": "ann", "Secret": "secret" });
    let helper = format!("#!/bin/sh\nread server; [ \"$1 $server\" = 'get {host}' ] && echo '{reply}'");
    fs::write(shop.path("helper"), helper).unwrap();
    shop.sh("install helper docker-credential-mock");
    for (config, outcome) in [
        (json!({ "auths": { host: { "auth": AUTH } } }), "pulled"),
        (
            json!({ "auths": { format!("http://{host}/v2/"): { "username": "ann", "password": "secret" } } }),
            "pulled",
        ),
        (json!({ "auths": { host: { "identitytoken": "r+1" } } }), "pulled"),
        (json!({ "auths": { host: {} }, "credsStore": "mock" }), "pulled"),
        (json!({ "credHelpers": { host: "mock" }, "credsStore": "missing" }), "pulled"),
        (json!({ "credsStore": "missing" }), "going on without docker-credential-missing"),
        (json!({ "auths": { &public.address: { "auth": AUTH } } }), "answered 401"),
        (json!({ "auths": AUTH }), "config.json: line 1 is malformed"),
    ] {
        configure(&shop, "elsewhere", config);
        let output = pull_with(&shop, host, &[("DOCKER_CONFIG", "elsewhere")]);
        assert_says(&output, outcome);
        assert!(!output.contains(AUTH));
    }
}

#[test]
fn a_password_goes_to_the_registry_and_not_where_it_redirects() {
    if is_puller() {
        return;
    }
    let shop = Workshop::with_sample();
    let registry = Registry::start(&shop);
    let behind = registry.address.clone();
    let honest = Mock::start(move |request| redirect(&behind, request));
    let real = registry.address.clone();
    let challenge = "401 No\nWWW-Authenticate:";
    let curious = Mock::start(move |request| {
        if request.target.contains("/manifests/") {
            redirect(&real, request)
        } else {
            reply(&format!("{challenge} Bearer realm=\"http://{}/token\"", request.host), "")
        }
    });
    for (storage, outcome) in [(honest, "pulled"), (curious, "answered 401")] {
        let behind = storage.address.clone();
        let front = Mock::start(move |request| {
            if request.authorization == format!("Basic {AUTH}") {
                redirect(&behind, request)
            } else {
                reply(&format!("{challenge} Basic realm=\"front\""), "")
            }
        });
        configure(&shop, ".docker", json!({ "auths": { &front.address: { "auth": AUTH } } }));
        assert_says(&pull_with(&shop, &front.address, &[]), outcome);
        let seen = storage.requests();
        assert!(!seen.is_empty());
        assert!(seen.iter().all(|request| request.authorization.is_empty()), "{seen:?}");
    }
}

#[test]
fn a_host_that_the_registry_redirects_to_gives_a_token_of_its_own_for_the_scope_that_it_names() {
    let shop = Workshop::with_sample();
    let registry = Registry::start(&shop);
    let behind = registry.address.clone();
    let other = Mock::start(move |request| match (&*request.target, &*request.authorization) {
        ("/token?scope=repository%3Amoved%3Apull", "") => reply("200 OK", r#"{"token": "own"}"#),
        (_, "Bearer own") => redirect(&behind, request),
        _ => {
            let challenge =
                format!(r#"Bearer realm="http://{}/token",scope="repository:moved:pull""#, request.host);
            reply(&format!("401 No\nWWW-Authenticate: {challenge}"), "")
        }
    });
    let front = Mock::start(move |request| redirect(&other.address, request));
    assert_eq!(
        shop.accept(format!("{}/team/app", front.address)).image.digest,
        shop.import("oci").image.digest
    );
}
