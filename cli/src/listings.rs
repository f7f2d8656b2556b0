//! Tables for people, and JSON for programs.

use std::io::Write;
use std::time::Duration;

use serde::Serialize;
use serde_json::json;
use tabwriter::TabWriter;
use thawbox_sandbox::{
    AuditInfo, ImageInfo, ProcessInfo, Reason, SandboxInfo, Size, SnapshotInfo, State, Stats, Time, printable,
};

use crate::FAILURE;
use crate::args::Format;
use crate::doctor::{Check, Health};
use crate::stdio::{print_line, say};

const MAX_CELL: usize = 80;

pub fn sandboxes(sandboxes: &[SandboxInfo], format: Format) -> anyhow::Result<()> {
    let row = |sandbox: &SandboxInfo| {
        let unlimited = if sandbox.state == State::Running { "none" } else { "-" };
        let has_column = |key: &str, value: &String| {
            [("session", &sandbox.session), ("user", &sandbox.user)].contains(&(key, &Some(value.clone())))
        };
        let labels = sandbox.metadata.iter().filter(|(key, value)| !has_column(key, value));
        [
            sandbox.id.clone(),
            sandbox.name.clone().unwrap_or("-".into()),
            word(sandbox.state),
            sandbox.image.clone(),
            sandbox.cpus.to_string(),
            Size(sandbox.memory).to_string(),
            sandbox.lease_seconds.map_or(unlimited.into(), seconds),
            date(&sandbox.created),
            optional(&sandbox.tenant),
            optional(&sandbox.session),
            optional(&sandbox.user),
            optional(&sandbox.template),
            Vec::from_iter(sandbox.ports.iter().map(ToString::to_string)).join(","),
            shortened(&Vec::from_iter(labels.map(|(key, value)| format!("{key}={value}"))).join(",")),
        ]
    };
    let header = [
        "ID",
        "NAME",
        "STATE",
        "IMAGE",
        "CPUS",
        "MEMORY",
        "LEASE",
        "CREATED",
        "TENANT?",
        "SESSION?",
        "USER?",
        "TEMPLATE?",
        "PORTS?",
        "METADATA?",
    ];
    if format.json {
        return print_json(&sandboxes);
    }
    print_table(header, sandboxes.iter().map(row))?;
    for SandboxInfo { id, rollback, .. } in sandboxes {
        if let Some(rollback) = rollback {
            say(&format!("sandbox {id} {rollback}"));
        }
    }
    Ok(())
}

pub fn processes(processes: &[ProcessInfo], format: Format) -> anyhow::Result<()> {
    let object = |ProcessInfo { pid, user, argv, duration, exit, .. }: &ProcessInfo| {
        let (exit_code, reason) = exit.map(|exit| (exit.code, exit.reason)).unzip();
        let seconds = duration.as_millis() as f64 / 1000.0;
        json!({ "pid": pid, "user": user, "argv": argv, "seconds": seconds, "exit_code": exit_code, "reason": reason })
    };
    let row = |process: &ProcessInfo| {
        let state = match process.exit {
            None => "running".to_owned(),
            Some(exit) if exit.reason == Reason::Signal => format!("signal {}", exit.code - 128),
            Some(exit) => format!("{} ({})", word(exit.reason), exit.code),
        };
        [
            process.pid.to_string(),
            process.user.clone(),
            state,
            seconds(process.duration.as_secs()),
            process.argv.join(" "),
        ]
    };
    if format.json {
        print_json(&processes.iter().map(object).collect::<Vec<_>>())
    } else {
        print_table(["PID", "USER", "STATE", "TIME", "COMMAND"], processes.iter().map(row))
    }
}

pub fn snapshots(snapshots: &[SnapshotInfo], format: Format) -> anyhow::Result<()> {
    if format.json {
        return print_json(&snapshots);
    }
    let row = |snapshot: &SnapshotInfo| {
        [
            snapshot.name.clone(),
            snapshot.image.clone(),
            snapshot.cpus.to_string(),
            Size(snapshot.memory).to_string(),
            mebibytes(snapshot.size),
            date(&snapshot.created),
        ]
    };
    print_table(["NAME", "IMAGE", "CPUS", "MEMORY", "ADDED", "CREATED"], snapshots.iter().map(row))?;
    for SnapshotInfo { name, damage, .. } in snapshots {
        if let Some(damage) = damage {
            say(&format!("snapshot {name} cannot be used: {damage}"));
        }
    }
    Ok(())
}

pub fn images(images: &[ImageInfo], format: Format) -> anyhow::Result<()> {
    if format.json {
        return print_json(&images);
    }
    let row = |image: &ImageInfo| {
        [image.name.clone(), mebibytes(image.size), date(&image.created), image.source.clone()]
    };
    print_table(["NAME", "SIZE", "CREATED", "SOURCE"], images.iter().map(row))?;
    for ImageInfo { name, damage, .. } in images {
        if let Some(damage) = damage {
            say(&format!("image {name} cannot be used: {damage}"));
        }
    }
    Ok(())
}

pub fn stats(sandboxes: &[Stats], format: Format) -> anyhow::Result<()> {
    let pair = |first, second| format!("{} / {}", mebibytes(first), mebibytes(second));
    let row = |stats: &Stats| {
        [
            stats.id.clone(),
            stats.name.clone().unwrap_or("-".into()),
            format!("{:.1}%", stats.cpu_percent),
            format!("{} / {}", mebibytes(stats.memory), Size(stats.memory_limit)),
            format!("{} / {}", mebibytes(stats.disk), Size(stats.disk_limit)),
            pair(stats.read, stats.written),
            pair(stats.received, stats.sent),
        ]
    };
    let header = ["ID", "NAME", "CPU", "MEMORY", "DISK", "READ / WRITTEN", "RECEIVED / SENT"];
    if format.json { print_json(&sandboxes) } else { print_table(header, sandboxes.iter().map(row)) }
}

pub fn audit_logs(logs: &[AuditInfo], format: Format) -> anyhow::Result<()> {
    let row = |log: &AuditInfo| {
        let name = log.name.clone().unwrap_or("-".into());
        [
            log.id.clone(),
            name,
            date(&log.created),
            mebibytes(log.size),
            log.retention_seconds.map_or("for ever".into(), seconds),
            optional(&log.tenant),
            optional(&log.session),
            optional(&log.user),
            optional(&log.template),
            log.state.into(),
            log.stopped.as_deref().map(date).unwrap_or_default(),
            shortened(&optional(&log.reason)),
        ]
    };
    if format.json {
        print_json(&logs)
    } else {
        print_table(
            [
                "ID",
                "NAME",
                "CREATED",
                "SIZE",
                "KEPT",
                "TENANT?",
                "SESSION?",
                "USER?",
                "TEMPLATE?",
                "STATE",
                "STOPPED?",
                "REASON?",
            ],
            logs.iter().map(row),
        )
    }
}

/// Returns the exit status.
pub fn checks(checks: &[Check], format: Format) -> anyhow::Result<u8> {
    if format.json {
        print_json(&checks)?;
    } else {
        for Check { name, health, detail, .. } in checks {
            print_line(&format!("{:<8} {name:<14} {detail}", word(health)))?;
        }
    }
    Ok(if checks.iter().any(|check| check.health == Health::Error) { FAILURE } else { 0 })
}

pub fn print_json(value: &impl Serialize) -> anyhow::Result<()> {
    Ok(print_line(&thawbox_audit::json::to_pretty(value)?)?)
}

/// A cell may hold a guest's text. A column whose heading ends in `?` is left out if all its cells are empty.
pub fn print_table<const N: usize>(
    header: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> anyhow::Result<()> {
    let rows = Vec::from_iter(rows);
    let is_shown =
        |column: &usize| !header[*column].ends_with('?') || rows.iter().any(|row| !row[*column].is_empty());
    let columns = Vec::from_iter((0..N).filter(is_shown));
    let mut table = TabWriter::new(Vec::new());
    write!(
        table,
        "{}",
        Vec::from_iter(columns.iter().map(|column| header[*column].trim_end_matches('?'))).join("\t")
    )?;
    for row in &rows {
        let cell =
            |column: &usize| if row[*column].is_empty() { "-".into() } else { printable(&row[*column]) };
        write!(table, "\n{}", Vec::from_iter(columns.iter().map(cell)).join("\t"))?;
    }
    Ok(print_line(&String::from_utf8(table.into_inner()?)?)?)
}

/// How JSON spells a variant.
fn word(variant: impl Serialize) -> String {
    json!(variant).as_str().unwrap_or_default().to_owned()
}

fn optional(text: &Option<String>) -> String {
    text.clone().unwrap_or_default()
}

/// `--json` has all of it.
fn shortened(text: &str) -> String {
    text.char_indices().nth(MAX_CELL).map_or_else(|| text.into(), |(end, _)| format!("{}...", &text[..end]))
}

/// In the largest unit that it fills.
pub fn bytes(count: u64) -> String {
    let unit = (count.max(1).ilog2() / 10).clamp(1, 4);
    format!("{:.1}{}iB", count as f64 / 1024_f64.powi(unit as i32), ["K", "M", "G", "T"][unit as usize - 1])
}

fn mebibytes(bytes: u64) -> String {
    format!("{:.1}MiB", bytes as f64 / f64::from(1 << 20))
}

fn seconds(count: u64) -> String {
    Time(Duration::from_secs(count)).to_string()
}

/// Leaves out the fraction of a second.
fn date(time: &str) -> String {
    time.split_once('.').map_or("-".into(), |(whole, _)| format!("{whole}Z"))
}
