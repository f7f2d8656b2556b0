//! The `thawbox` program.

fn main() {
    thawbox::main()
}
