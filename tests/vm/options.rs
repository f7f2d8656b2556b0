//! Flags and configuration files.

use crate::harness::{Host, MIB};

#[test]
fn a_configuration_is_yaml_or_json_and_flags_override_it() {
    let host = Host::new();
    host.write("box.yaml", "name: from-yaml\nmemory: 64MiB\ndisk: 128m\nlease: none\n");
    host.write("box.json", r#"{"name": "from-json", "cpus": 7, "memory": "64m", "disk": "128MiB"}"#);
    for (options, name) in
        [("--config box.yaml", "from-yaml"), ("--cpus 1 --config box.json --name from-flag", "from-flag")]
    {
        let row = host.create(options).row().unwrap();
        assert!(row["name"] == name && row["cpus"] == 1, "{row}");
        assert!(row["memory"] == 64 * MIB && row["disk"] == 128 * MIB, "{row}");
    }
}

#[test]
fn a_mistake_in_a_configuration_is_located() {
    let host = Host::new();
    host.write("key.yaml", "cpus: 1\n# A comment.\nmemroy: 1GiB\n");
    host.call("run --config key.yaml -- true").fails("memroy").says("key.yaml").says("line 3");
    host.write("key.json", "{\n\"cups\": 1\n}");
    host.call("run --config key.json -- true").fails("cups").says("line 2");
    host.write("value.yaml", "cpus: 1\nmemory: plenty\n");
    host.call("run --config value.yaml -- true").fails("plenty").says("line 2");
    host.call("run --config absent.yaml -- true").fails("absent.yaml");
    host.assert_no_sandboxes();
}

#[test]
fn a_mistake_on_the_command_line_is_named() {
    let host = Host::new();
    for (words, culprit) in [
        ("frobnicate", "frobnicate"),
        ("run --frobnicate -- true", "--frobnicate"),
        ("run --memory plenty -- true", "plenty"),
        ("run --timeout soon -- true", "soon"),
        ("run --accel magic -- true", "magic"),
        ("run --image NoReference -- true", "NoReference"),
        ("run --from unheard-of -- true", "unheard-of"),
        ("exec stranger -- true", "stranger"),
        ("ps stranger", "stranger"),
        ("run", ""),
    ] {
        assert_eq!(host.call(words).exits(125).says(culprit).text(), "");
    }
    host.assert_no_sandboxes();
    assert!(host.call("--help").succeeds().contains("snapshot"));
}
