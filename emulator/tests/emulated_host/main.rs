//! Tests with a real QEMU. This program is also their broker, and one of their commands.

mod confined;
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
    match &env::args_os().collect::<Vec<_>>()[..] {
        [_, flag, folder] if flag == BROKER_FLAG => {
            let result = block_on(thawbox_emulator::run_broker(Cache::new(folder.into())));
            ExitCode::from(u8::from(result.is_err()))
        }
        [_, flag, file] if flag == inside::MAP_FLAG => {
            inside::write_through_a_mapping(file.as_ref());
            ExitCode::SUCCESS
        }
        _ => run_tests(),
    }
}

fn run_tests() -> ExitCode {
    let confined = Arc::new(Host::new());
    let unconfined = Arc::new(Host::unconfined());
    let groups = [(inside::TESTS, &unconfined), (confined::TESTS, &confined), (lifecycle::TESTS, &confined)];
    let trials = groups.into_iter().flat_map(|(tests, shared)| {
        tests.iter().map(move |&(name, test)| {
            let host = shared.clone();
            Trial::test(name, move || {
                test(&host);
                Ok(())
            })
        })
    });
    // The tests take turns with the emulated hosts, and some of them kill one.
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
