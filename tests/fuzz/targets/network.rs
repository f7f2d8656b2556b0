//! Fuzzes what a guest sends to its egress proxy.
#![cfg_attr(fuzzing, no_main)]

thawbox_fuzz::target!(
    thawbox_egress::fuzz::network,
    thawbox_egress::fuzz::http2_requests,
    thawbox_egress::fuzz::first_bytes,
    thawbox_egress::fuzz::secret_headers,
    thawbox_fuzz::messages::stream_frames
);
