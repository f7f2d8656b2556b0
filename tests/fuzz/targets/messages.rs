//! Fuzzes what the supervisor takes from a monitor or a guest.
#![cfg_attr(fuzzing, no_main)]

thawbox_fuzz::target!(
    thawbox_fuzz::messages::mux,
    thawbox_fuzz::messages::monitor,
    thawbox_fuzz::messages::agent,
    thawbox_fuzz::messages::files,
    thawbox_fuzz::messages::transfer,
    thawbox_fuzz::messages::changes,
    thawbox_s3::fuzz::objects
);
