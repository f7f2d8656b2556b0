//! The fuzz harnesses that need only public interfaces. The others lie in their own crates.

mod image;
pub mod messages;
pub mod snapshot;

pub use image::image_layers;

/// Makes a program into a libFuzzer target. Of several harnesses, an input's first byte picks one.
#[macro_export]
macro_rules! target {
    ($($harness:path),+ $(,)?) => {
        #[cfg(fuzzing)]
        libfuzzer_sys::fuzz_target!(|data: &[u8]| $crate::dispatch(&[$($harness),+], data));

        #[cfg(not(fuzzing))]
        fn main() -> Result<(), &'static str> {
            Err(concat!("this build has no fuzzer: use `cargo fuzz run -s none ", env!("CARGO_BIN_NAME"), "`"))
        }
    };
}

/// Runs the harness that the first byte of `data` picks, on the rest.
pub fn dispatch(harnesses: &[fn(&[u8])], data: &[u8]) {
    if let Some((choice, rest)) = data.split_first() {
        harnesses[usize::from(*choice) % harnesses.len()](rest);
    }
}
