//! Links `thawbox-vmm` statically, which saves every start the loading of libraries.
//!
//! `+crt-static` would apply to both programs, and `cargo install` would not pass it on. So the monitor's link
//! alone gets a folder in which each library that rustc asks for leads to its static counterpart.

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

const STAND_INS: [(&str, &str); 3] = [
    ("libc.so", "GROUP(-l:libc.a -l:libgcc.a -l:libgcc_eh.a)"),
    ("libgcc_s.so", "INPUT(-l:libgcc_eh.a)"),
    ("libm.so", "INPUT(-l:libm.a)"),
];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var("CARGO_CFG_TARGET_FEATURE").is_ok_and(|features| features.contains("crt-static")) {
        return Ok(());
    }
    let folder = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    for (name, script) in STAND_INS {
        fs::write(folder.join(name), script)?;
    }
    for argument in ["-static-pie".to_owned(), format!("-L{}", folder.display())] {
        println!("cargo::rustc-link-arg-bin=thawbox-vmm={argument}");
    }
    Ok(())
}
