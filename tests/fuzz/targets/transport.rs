//! Fuzzes the MMIO transport and its queues.
#![cfg_attr(fuzzing, no_main)]

thawbox_fuzz::target!(thawbox_vmm::fuzz::transport);
