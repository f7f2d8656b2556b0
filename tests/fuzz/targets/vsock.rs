//! Fuzzes virtio-vsock.
#![cfg_attr(fuzzing, no_main)]

thawbox_fuzz::target!(thawbox_vmm::fuzz::vsock);
