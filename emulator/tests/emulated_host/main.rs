//! Tests with a real QEMU. This program is also their broker.

mod host;
mod inside;
mod lifecycle;

use std::env;
use std::process::ExitCode;
use std::sync::Arc;

use host::{BROKER_FLAG, Host, block_on};
use libtest_mimic::{Arguments, Trial};
use thawbox_store::Cache;

fn main() -> ExitCode {
    if let [_, flag, folder] = &env::args_os().collect::<Vec<_>>()[..]
        && flag == BROKER_FLAG
    {
        let result = block_on(thawbox_emulator::run_broker(Cache::new(folder.into())));
        return ExitCode::from(u8::from(result.is_err()));
    }

    let shared = Arc::new(Host::new());
    let trials = inside::TESTS.iter().chain(lifecycle::TESTS).map(|&(name, test)| {
        let host = shared.clone();
        Trial::test(name, move || {
            test(&host);
            Ok(())
        })
    });
    // The tests take turns with one emulated host, and some of them kill it.
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    libtest_mimic::run(&arguments, trials.collect()).exit_code()
}

type Test = (&'static str, fn(&Host));

macro_rules! tests {
    ($($name:ident),* $(,)?) => {
        pub const TESTS: &[crate::Test] = &[$((stringify!($name), $name)),*];
    };
}
use tests;
