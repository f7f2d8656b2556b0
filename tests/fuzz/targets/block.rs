//! Fuzzes virtio-blk.
#![cfg_attr(fuzzing, no_main)]

thawbox_fuzz::target!(thawbox_vmm::fuzz::block);
