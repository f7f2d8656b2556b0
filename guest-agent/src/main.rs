//! The first process of a sandbox.

fn main() -> std::process::ExitCode {
    thawbox_agent::run()
}
