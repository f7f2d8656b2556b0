//! Compiles the guest agent.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    thawbox_static_build::build("thawbox-agent")
}
