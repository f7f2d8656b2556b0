//! The figures that are read anew for each request.

use std::path::PathBuf;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::{Label, PREFIX};

type PoolLabels = Vec<(&'static str, String)>;

pub struct Readings {
    /// How many are in each state.
    pub sandboxes: [(&'static str, usize); 3],
    /// The memory of the running sandboxes by their sizes, and its limit.
    pub reserved_memory: (u64, Option<u64>),
    pub running_builds: usize,
    /// Whether S3 answers, if it is used.
    pub is_store_usable: Option<bool>,
    /// The folders whose file systems are measured, by their labels.
    pub folders: [(&'static str, PathBuf); 3],
    pub pools: Vec<PoolReading>,
}

pub struct PoolReading {
    pub template: String,
    /// `None` for one that all tenants share.
    pub tenant: Option<String>,
    pub waiting: usize,
    /// How many should be waiting.
    pub size: usize,
    /// The starts that it has had a guest for, and those that it has not.
    pub requests: [u64; 2],
}

impl Readings {
    pub(super) fn to_registry(&self) -> Registry {
        let mut registry = Registry::with_prefix(PREFIX);
        let (reserved, limit) = self.reserved_memory;
        for (name, help, value) in [
            ("reserved_memory_bytes", "Memory of the running sandboxes, by their sizes", Some(reserved)),
            ("max_memory_bytes", "The most that this may be", limit),
            ("builds", "Builds of templates that are running", Some(self.running_builds as u64)),
            ("s3_up", "Whether the S3 store can be used", self.is_store_usable.map(u64::from)),
        ] {
            let Some(value) = value else { continue };
            let gauge = <Gauge>::default();
            gauge.set(value as i64);
            registry.register(name, help, gauge);
        }
        let [sandboxes, sizes, available] = <[Family<Label, Gauge>; 3]>::default();
        for (state, count) in self.sandboxes {
            sandboxes.get_or_create(&[("state", state)]).set(count as i64);
        }
        for (folder, path) in &self.folders {
            let Ok(system) = rustix::fs::statvfs(path) else { continue };
            sizes.get_or_create(&[("folder", folder)]).set((system.f_blocks * system.f_frsize) as i64);
            available.get_or_create(&[("folder", folder)]).set((system.f_bavail * system.f_frsize) as i64);
        }
        registry.register("sandboxes", "Sandboxes that exist", sandboxes);
        registry.register("filesystem_size_bytes", "The size of the file system that a folder is on", sizes);
        registry.register("filesystem_available_bytes", "The room that is left there", available);
        self.register_pools(&mut registry);
        registry
    }

    fn register_pools(&self, registry: &mut Registry) {
        let [guests, sizes] = <[Family<PoolLabels, Gauge>; 2]>::default();
        let starts = Family::<PoolLabels, Counter>::default();
        for PoolReading { template, tenant, waiting, size, requests } in &self.pools {
            let labels = vec![("template", template.clone()), ("tenant", tenant.clone().unwrap_or_default())];
            guests.get_or_create(&labels).set(*waiting as i64);
            sizes.get_or_create(&labels).set(*size as i64);
            for (outcome, count) in ["hit", "miss"].into_iter().zip(requests) {
                starts.get_or_create(&[&labels[..], &[("outcome", outcome.into())]].concat()).inc_by(*count);
            }
        }
        registry.register("pool_guests", "Guests that are waiting in a pool", guests);
        registry.register("pool_size", "Guests that should be", sizes);
        registry.register(
            "pool_starts",
            "Starts of a pool's template, by whether it had a guest for them",
            starts,
        );
    }
}
