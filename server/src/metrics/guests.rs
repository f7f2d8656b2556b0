//! What the sandboxes use and do, added up from their supervisors' reports.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use thawbox_api::Totals;
use thawbox_client::Client;

use super::Label;

/// Those that an alert rule watches, whose series must exist before their first event.
const URGENT_ALERTS: [&str; 2] = ["host_disk", "unsent"];

#[derive(Default)]
pub struct GuestMetrics {
    memory: Gauge,
    disk: Gauge,
    network_bytes: Family<Label, Counter>,
    denials: Counter,
    s3_operations: Family<Label, Counter>,
    s3_bytes: Family<Label, Counter>,
    alerts: Family<[(&'static str, String); 1], Counter>,
}

impl GuestMetrics {
    pub fn new(registry: &mut Registry) -> Self {
        let metrics = Self::default();
        let Self { memory, disk, network_bytes, denials, s3_operations, s3_bytes, alerts } = &metrics;
        registry.register(
            "guest_memory_bytes",
            "Memory that running sandboxes share with nobody",
            memory.clone(),
        );
        registry.register("guest_disk_bytes", "Data on the disks of running sandboxes", disk.clone());
        registry.register(
            "network_bytes",
            "Traffic of the connections that guests open",
            network_bytes.clone(),
        );
        registry.register(
            "denials",
            "Look-ups, connections and requests that a rule blocked",
            denials.clone(),
        );
        registry.register("s3_operations", "Operations on S3 mounts", s3_operations.clone());
        registry.register(
            "s3_bytes",
            "Content that was read from and written to S3 mounts",
            s3_bytes.clone(),
        );
        registry.register("alerts", "Alerts that sandboxes have raised", alerts.clone());
        let alerts = URGENT_ALERTS.map(|kind| (kind.into(), 0)).into();
        metrics.add(&Totals::default(), &Totals { alerts, ..Totals::default() });
        metrics
    }

    /// Counts a sandbox until it stops. What it did before its first report is left out, since an earlier server may
    /// have counted that.
    pub async fn follow(&self, sandbox: &Client) {
        let mut latest: Option<Totals> = None;
        let watched = sandbox.watch_totals(|totals| {
            let before = latest.take().unwrap_or_else(|| Totals { memory: 0, disk: 0, ..totals.clone() });
            self.add(&before, latest.insert(totals));
        });
        if let Err(error) = watched.await {
            tracing::debug!(%error, sandbox = sandbox.id(), "a sandbox is missing from the metrics");
        }
        if let Some(last) = latest {
            self.add(&last, &Totals { memory: 0, disk: 0, ..last.clone() });
        }
    }

    fn add(&self, before: &Totals, after: &Totals) {
        let Totals { memory, disk, network_bytes, denials, s3_operations, s3_bytes, alerts } = after;
        self.memory.inc_by(memory.wrapping_sub(before.memory) as i64);
        self.disk.inc_by(disk.wrapping_sub(before.disk) as i64);
        self.denials.inc_by(denials.saturating_sub(before.denials));
        for (family, label, values, after, before) in [
            (&self.network_bytes, "direction", ["received", "sent"], network_bytes, before.network_bytes),
            (&self.s3_operations, "outcome", ["ok", "error"], s3_operations, before.s3_operations),
            (&self.s3_bytes, "direction", ["read", "written"], s3_bytes, before.s3_bytes),
        ] {
            for (index, value) in values.into_iter().enumerate() {
                family.get_or_create(&[(label, value)]).inc_by(after[index].saturating_sub(before[index]));
            }
        }
        for (kind, count) in alerts {
            let new = count.saturating_sub(before.alerts.get(kind).copied().unwrap_or_default());
            self.alerts.get_or_create(&[("alert", kind.clone())]).inc_by(new);
        }
    }
}
