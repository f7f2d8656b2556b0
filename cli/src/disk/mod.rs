//! `df` and `prune`.

mod measure;

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use clap::Args;
use measure::{Inventory, Room};
use serde::Serialize;
use serde_json::json;
use thawbox_sandbox::Host;
use thawbox_state::{BuildCache, CacheLock, Holding, HoldingKind, holdings};
use thawbox_store::{Digest, IoContext};
use thawbox_supervisor::Node;
use thawbox_vmm_client::{spawn_blocking, tenant_images_folder};

use crate::args::Format;
use crate::listings::{bytes, print_json, print_table};
use crate::stats;
use crate::stdio::say;

#[derive(Args)]
pub struct PruneOptions {
    /// Only show what would be removed
    #[arg(long)]
    dry_run: bool,
    /// Also the kernels and the built-in images, which take minutes to build again
    #[arg(short, long)]
    all: bool,
    #[command(flatten)]
    format: Format,
}

/// Something that takes room.
struct Item {
    kind: &'static str,
    name: Option<String>,
    paths: Vec<PathBuf>,
    /// What a running sandbox has written to its disk, which is a file with no name.
    unnamed_bytes: u64,
    removal: Removal,
}

#[derive(Clone, Copy, PartialEq)]
enum Removal {
    ByHand,
    Prune,
    PruneAll,
}

#[derive(Serialize)]
struct Row<'a> {
    kind: &'static str,
    name: Option<&'a str>,
    #[serde(flatten)]
    room: Room,
}

pub async fn df(host: &Host, format: Format) -> anyhow::Result<()> {
    let node: &Node = host.as_ref();
    let mut items = items(node)?;
    for stats in stats::of_all(host).await? {
        let own =
            items.iter_mut().find(|item| item.kind == "sandbox" && item.name.as_ref() == Some(&stats.id));
        if let Some(item) = own {
            item.unnamed_bytes = stats.own_disk;
        }
    }
    let (items, inventory) = take_inventory(items).await;
    let total = inventory.room_of(|_| true).size;
    let prunable = inventory.room_of(|index| items[index].removal == Removal::Prune).frees;
    let rows = rows(&items, &inventory, |_| true);
    if format.json {
        return print_json(&json!({ "items": rows, "total": total, "prunable": prunable }));
    }
    print_rows(&rows)?;
    say(&format!("{} in all, of which `thawbox prune` would free {}", bytes(total), bytes(prunable)));
    Ok(())
}

pub async fn prune(host: &Host, PruneOptions { dry_run, all, format }: PruneOptions) -> anyhow::Result<()> {
    let node: &Node = host.as_ref();
    let cache = node.cache.clone();
    let lock =
        move || CacheLock::exclusive(&cache, || say("waiting for the starts and builds that are under way"));
    let _caches = if dry_run { None } else { Some(spawn_blocking(lock).await?) };
    let (items, inventory) = take_inventory(items(node)?).await;
    let is_pruned = |item: &Item| item.removal == Removal::Prune || all && item.removal == Removal::PruneAll;
    let freed = inventory.room_of(|index| is_pruned(&items[index])).frees;
    if !dry_run {
        let node = node.clone();
        spawn_blocking(move || remove_rebuildable(&node, all)).await?;
    }
    let rows = rows(&items, &inventory, is_pruned);
    if format.json {
        return print_json(&json!({ "items": rows, "freed": freed }));
    }
    print_rows(&rows)?;
    say(&format!("{} {}", if dry_run { "that would free" } else { "freed" }, bytes(freed)));
    Ok(())
}

fn remove_rebuildable(node: &Node, all: bool) -> anyhow::Result<()> {
    for cache in BuildCache::all(&node.home)? {
        cache.remove_rebuildable()?;
    }
    if node.home.path().exists() {
        node.gc().collect(|| {})?;
    }
    let kept = if all {
        BTreeSet::new()
    } else {
        slow_products(node).into_iter().flat_map(|(_, files)| files).collect()
    };
    node.cache.retain(&kept)?;
    let copies = tenant_images_folder(&node.cache);
    if copies.exists() {
        fs::remove_dir_all(&copies).io_context("remove", &copies)?;
    }
    Ok(())
}

/// What takes minutes to build.
fn slow_products(Node { cache, .. }: &Node) -> [(&'static str, Vec<Digest>); 2] {
    let kernels =
        [thawbox_kernel::CACHE_KIND, thawbox_emulator::KERNEL_CACHE_KIND].map(|kind| cache.products(kind));
    [("kernels", kernels.concat()), ("built-in images", thawbox_rootfs::cached_images(cache))]
}

fn items(node: &Node) -> anyhow::Result<Vec<Item>> {
    let item = |kind, name, paths, removal| Item { kind, name, paths, unnamed_bytes: 0, removal };
    let mut items = Vec::new();
    for Holding { kind, name, paths } in holdings(&node.home)? {
        let (kind, removal) = match kind {
            HoldingKind::Sandbox => ("sandbox", Removal::ByHand),
            HoldingKind::Snapshot => ("snapshot", Removal::ByHand),
            HoldingKind::Image => ("image", Removal::ByHand),
            HoldingKind::AuditLogs => ("audit logs", Removal::ByHand),
            HoldingKind::DiagnosticLogs => ("diagnostic logs", Removal::ByHand),
            HoldingKind::BuildCache => ("build cache", Removal::Prune),
            HoldingKind::Garbage => ("garbage", Removal::Prune),
        };
        items.push(item(kind, name, paths, removal));
    }
    let mut uploads = Vec::new();
    for cache in BuildCache::all(&node.home)? {
        uploads.extend(cache.recent_uploads()?);
    }
    items.push(item("recent uploads for builds", None, uploads, Removal::ByHand));
    for (name, folder) in thawbox_server::stored_volumes(&node.home)? {
        items.push(item("volume", Some(name), vec![folder], Removal::ByHand));
    }
    let blobs = node.cache.blobs();
    let files = fs::read_dir(blobs.folder()).into_iter().flatten().flatten();
    let mut rest = BTreeSet::from_iter(files.filter_map(|file| Digest::parse(file.file_name().to_str()?)));
    for (kind, products) in slow_products(node) {
        rest.retain(|file| !products.contains(file));
        items.push(item(
            kind,
            None,
            products.iter().map(|file| blobs.path(file)).collect(),
            Removal::PruneAll,
        ));
    }
    items.push(item(
        "base snapshots and other caches",
        None,
        rest.iter().map(|file| blobs.path(file)).collect(),
        Removal::Prune,
    ));
    items.push(item(
        "tenants' copies of images",
        None,
        vec![tenant_images_folder(&node.cache)],
        Removal::Prune,
    ));
    items.push(item(
        "partly downloaded snapshots",
        None,
        vec![node.cache.folder().join("partial")],
        Removal::ByHand,
    ));
    Ok(items)
}

async fn take_inventory(items: Vec<Item>) -> (Vec<Item>, Inventory) {
    spawn_blocking(move || {
        let inventory = Inventory::of(items.iter().map(|item| (&item.paths[..], item.unnamed_bytes)));
        (items, inventory)
    })
    .await
}

/// Those that free the most come first.
fn rows<'a>(items: &'a [Item], inventory: &Inventory, is_wanted: impl Fn(&Item) -> bool) -> Vec<Row<'a>> {
    let wanted =
        items.iter().zip(inventory.room_of_each()).filter(|(item, room)| is_wanted(item) && room.size > 0);
    let mut rows =
        Vec::from_iter(wanted.map(|(item, room)| Row { kind: item.kind, name: item.name.as_deref(), room }));
    rows.sort_by_key(|row| std::cmp::Reverse(row.room.frees));
    rows
}

fn print_rows(rows: &[Row]) -> anyhow::Result<()> {
    let cells = |Row { kind, name, room }: &Row| {
        [(*kind).into(), name.unwrap_or("-").into(), bytes(room.size), bytes(room.frees)]
    };
    print_table(["KIND", "NAME", "SIZE", "FREES"], rows.iter().map(cells))
}
