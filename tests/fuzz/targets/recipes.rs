//! Fuzzes what a build reads: its recipe, the names of its images, a registry's challenges and its commands' output.
#![cfg_attr(fuzzing, no_main)]

thawbox_fuzz::target!(
    thawbox_builder::fuzz::dockerfile,
    thawbox_builder::fuzz::words,
    thawbox_builder::fuzz::api_steps,
    thawbox_builder::fuzz::ignore_rules,
    thawbox_builder::fuzz::masked_output,
    thawbox_rootfs::fuzz::references,
    thawbox_rootfs::fuzz::challenges
);
