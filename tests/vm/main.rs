//! Tests of the `thawbox` command on real VMs, with or without hardware virtualization.
//!
//! Run `thawbox setup` first: no test waits long enough for a kernel to be built.
//!
//! | Variable | Sets | Default |
//! |---|---|---|
//! | `THAWBOX_TEST_STARTS` | how many warm starts must succeed in a row | 10 |
//! | `THAWBOX_TEST_GENERATIONS` | the length of a chain of snapshots | 4 |
//! | `THAWBOX_TEST_KEYS` | the number of keys in a large folder on S3 | 2100 |
//! | `THAWBOX_TEST_CACHES` | cache folders to spread the tests over, each with an emulated host | the user's |

mod agent;
mod alerts;
mod audit;
mod bench;
mod boot_ids;
mod builds;
mod cache;
mod clocks;
mod commands;
mod cow_diff;
mod cow_files;
mod crashes;
mod disk_only;
mod emulate;
mod exhaustion;
mod files;
mod floods;
mod foreground;
mod forks;
mod harness;
mod hosts;
mod hung_guests;
mod image;
mod imports;
mod installed;
mod jail;
mod machine;
mod monitor_alone;
mod network_clients;
mod network_resets;
mod network_rules;
mod network_secrets;
mod options;
mod paused_forks;
mod processes;
mod rollbacks;
mod s3_boundary;
mod s3_durability;
mod s3_files;
mod s3_snapshots;
mod s3_stores;
mod s3_unsent;
mod sandboxes;
mod shared_pages;
mod snapshot_faults;
mod snapshots;
mod starts;
mod streams;
mod terminal;
mod volume_rules;
mod volume_snapshots;
mod volume_syncs;
mod volumes;
mod whole;
