//! Fuzzes the snapshot loader.
#![cfg_attr(fuzzing, no_main)]

thawbox_fuzz::target!(
    thawbox_fuzz::snapshot::manifest,
    thawbox_fuzz::snapshot::layers,
    thawbox_fuzz::snapshot::partial_layer,
    thawbox_vmm::fuzz::restored_devices,
    thawbox_vmm::fuzz::restored_fs
);
