//! Compiles the emulated host's init.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    thawbox_static_build::build("thawbox-emulator-init")
}
