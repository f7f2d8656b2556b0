//! For build scripts: compiles a package of this workspace as a static program, with a second cargo.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

const TARGET: &str = "x86_64-unknown-linux-gnu";
const PROFILE: &str = "agent";
/// Settings of the outer build that must not affect the program.
const OUTER_SETTINGS: [&str; 5] =
    ["CARGO_BUILD_", "CARGO_PROFILE_", "CARGO_INCREMENTAL", "CLIPPY_", "RUSTFLAGS"];

/// Compiles `package` to `program` in the caller's `OUT_DIR`, and writes its BLAKE3 digest to `program.digest`.
pub fn build(package: &str) -> Result<(), Box<dyn Error>> {
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    let caller = PathBuf::from(env::var_os("CARGO_MANIFEST_DIR").ok_or("CARGO_MANIFEST_DIR is not set")?);
    let workspace = caller
        .ancestors()
        .find(|folder| folder.join("Cargo.lock").exists())
        .ok_or("no Cargo.lock was found")?;

    let program = compile(package, workspace, &target_folder(&out))?;
    let bytes = fs::read(&program)?;
    fs::write(out.join("program.digest"), blake3::hash(&bytes).as_bytes())?;
    fs::write(out.join("program"), bytes)?;

    for input in inputs(workspace, &fs::read_to_string(program.with_extension("d"))?) {
        println!("cargo::rerun-if-changed={}", input.display());
    }
    Ok(())
}

/// Build, test and clippy each have an `OUT_DIR` of their own, `TARGET/PROFILE/build/PACKAGE/out`. A folder
/// beside the profiles serves them all, and is not covered by the outer cargo's lock.
fn target_folder(out: &Path) -> PathBuf {
    let build = out.ancestors().take(4).find(|folder| folder.ends_with("build"));
    build.and_then(|build| build.ancestors().nth(2)).unwrap_or(out).join("guest-agent")
}

fn compile(package: &str, workspace: &Path, target_folder: &Path) -> Result<PathBuf, Box<dyn Error>> {
    let mut cargo = Command::new(env::var_os("CARGO").ok_or("CARGO is not set")?);
    for (name, _) in env::vars_os() {
        if OUTER_SETTINGS.iter().any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes())) {
            cargo.env_remove(name);
        }
    }
    let status = cargo
        .current_dir(workspace)
        .args(["build", "--locked", "--package", package, "--profile", PROFILE, "--target", TARGET])
        .arg("--target-dir")
        .arg(target_folder)
        .env("CARGO_ENCODED_RUSTFLAGS", compiler_flags(workspace).join("\x1f"))
        // An empty wrapper also overrides one from a configuration file.
        .env("RUSTC_WRAPPER", "")
        .env("RUSTC_WORKSPACE_WRAPPER", "")
        .stdout(io::stderr())
        .status()?;
    if !status.success() {
        return Err(format!("cannot compile {package}: cargo ended with {status}").into());
    }
    Ok(target_folder.join(TARGET).join(PROFILE).join(package))
}

fn compiler_flags(workspace: &Path) -> Vec<String> {
    let mut flags = vec!["-Ctarget-feature=+crt-static".into(), "-Crelocation-model=static".into()];
    let cargo_home =
        env::var_os("CARGO_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cargo")));
    if let Some(home) = cargo_home {
        flags.push(format!("--remap-path-prefix={}=/cargo", home.display()));
    }
    // The last match wins, and `cargo install --git` keeps the workspace inside cargo's home.
    flags.push(format!("--remap-path-prefix={}=/thawbox", workspace.display()));
    flags
}

/// The sources that cargo's make-style `rule` lists, the manifests of their packages, and the lock file.
fn inputs(workspace: &Path, rule: &str) -> Vec<PathBuf> {
    let sources = rule.split_once(": ").map_or("", |(_, sources)| sources).replace("\\ ", "\0");
    let mut inputs = vec![workspace.join("Cargo.toml"), workspace.join("Cargo.lock")];
    for source in sources.split_ascii_whitespace() {
        let source = workspace.join(source.replace('\0', " "));
        inputs.extend(source.ancestors().map(|folder| folder.join("Cargo.toml")).find(|file| file.exists()));
        inputs.push(source);
    }
    inputs.sort();
    inputs.dedup();
    inputs
}
