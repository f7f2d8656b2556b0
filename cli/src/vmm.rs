//! The monitor, which `thawbox` starts once for each sandbox.

fn main() {
    thawbox_vmm::run()
}
