//! The disk that a stage starts with.

use thawbox_api::config::{DEFAULT_IMAGE, Size, for_snapshot};
use thawbox_api::{Cause, Error};
use thawbox_client::snapshots::{Contents, HeldSnapshot};
use thawbox_client::{FirstCommand, LocalSandbox};
use thawbox_guest_protocol::agent;
use thawbox_rootfs::{ImageConfig, Imported, Login, Variant};
use thawbox_snapshot::Manifest;
use thawbox_state::{SnapshotMeta, SnapshotRecord};
use thawbox_store::{Blob, Digest};
use thawbox_supervisor::{Node, images};
use thawbox_vmm_client::spawn_blocking;
use tokio::sync::oneshot;

use crate::build::Shared;
use crate::{Line, Place, invalid};

/// The two blocks of zeros that end a tar archive.
const EMPTY_ARCHIVE: [u8; 1024] = [0; 1024];

/// What a name after `FROM` stands for.
#[derive(Clone)]
pub enum Base {
    /// A stored image. One that is missing is pulled and stored, as for any start.
    Image(String),
    /// A saved snapshot, by the name under which it is stored.
    Template(String),
    /// An image that is pulled into the tenant's own cache.
    Registry(String, Login),
    /// An image with no files.
    Scratch,
    /// The image of a built-in template.
    BuiltIn(&'static Variant),
}

impl Base {
    /// For a user who may name anything on `node`. `own` is the template that is being built, which is never its own base.
    pub fn of_name(node: &Node, name: &str, own: &str) -> Self {
        let is_image = name == DEFAULT_IMAGE || node.images().exists(name).unwrap_or(false);
        let is_saved =
            || !matches!(node.snapshots().load(name), Err(Error::NotFound(..) | Error::Invalid(_)));
        match name {
            "scratch" => Self::Scratch,
            _ if !is_image && name != own && is_saved() => Self::Template(name.into()),
            _ => Self::Image(name.into()),
        }
    }

    /// A disk-only record, which is in the cache. Its settings are the image's or the template's.
    pub(crate) async fn provide(&self, build: &Shared<'_>, place: Place) -> Result<SnapshotRecord, Error> {
        let node = &build.node;
        let blobs = node.home.blobs();
        let progress = node.progress.clone();
        let _guard = node.gc().guard().await?;
        let as_root = |settings: ImageConfig| ImageConfig {
            user: settings.user.clone().or(Some("0".into())),
            ..settings
        };
        let (name, image, settings) = match self {
            Self::Template(name) => return from_template(build, name, place).await,
            Self::Image(name) => {
                let (image, settings) = images::open(node, name).await?;
                (name.as_str(), image, settings)
            }
            Self::Scratch => {
                let image = thawbox_rootfs::image_from_tar(&EMPTY_ARCHIVE[..], &blobs)?;
                ("scratch", image, as_root(ImageConfig::default()))
            }
            &Self::BuiltIn(variant) => {
                let cache = node.seeded_cache();
                let image = spawn_blocking(move || variant.image(&cache, &*progress)).await?;
                (variant.name, image, ImageConfig::default())
            }
            Self::Registry(reference, login) => {
                let key = Digest::of_parts(&[b"pull", reference.as_bytes()]);
                if build.uses_cache
                    && let Some(record) = build.cached(&key).await
                {
                    return Ok(record);
                }
                (build.log)(place, Line::Note(&format!("pulling {reference}")));
                let Imported { image, settings } =
                    pull(node, reference.clone(), login.clone(), build.cache_bytes).await?;
                if image.file.metadata().is_ok_and(|file| file.len() > build.cache_bytes) {
                    node.home.mark_garbage();
                    return Err(invalid(format!(
                        "the image is larger than the build cache of {}",
                        Size(build.cache_bytes)
                    )));
                }
                let record = record_of(build, reference, &image, as_root(settings));
                return build.store_step(&key, &record).map(|()| record);
            }
        };
        let image = spawn_blocking(move || blobs.adopt(&image, Blob::check_content)).await?;
        let record = record_of(build, name, &image, settings);
        build.store_step(&Digest::of_parts(&[b"image", &image.digest.0]), &record).map(|()| record)
    }
}

fn record_of(build: &Shared, name: &str, image: &Blob, settings: ImageConfig) -> SnapshotRecord {
    let meta = SnapshotMeta { image: name.into(), settings, ..SnapshotMeta::default() };
    SnapshotRecord { manifest: Manifest::of_image(build.size, image.digest, agent::VERSION), meta }
}

async fn pull(node: &Node, reference: String, login: Login, max_bytes: u64) -> Result<Imported, Error> {
    let blobs = node.home.blobs();
    // A build that is stopped drops this future, and the thread must not go on downloading.
    let (wanted, _receiver) = oneshot::channel::<()>();
    let pull =
        move || thawbox_rootfs::pull(&reference, &login, max_bytes, &|| wanted.is_closed(), &blobs, &|_| {});
    let pulled = spawn_blocking(pull).await;
    pulled.map_err(|error| match error {
        thawbox_rootfs::Error::Store(error) => error.into(),
        error => invalid(error),
    })
}

/// A snapshot's memory can hold writes that its disk lacks, so it is restored once to save the disk alone.
async fn from_template(build: &Shared<'_>, name: &str, place: Place) -> Result<SnapshotRecord, Error> {
    let SnapshotRecord { manifest, meta } = build.node.snapshots().load(name)?;
    if !meta.may_be_started_by(&build.config) {
        return Err(Error::OtherUser(name.into()));
    }
    let key = Digest::of_parts(&[b"template", &manifest.encode()]);
    let mut record = match build.cached(&key).await {
        Some(record) => record,
        None => {
            (build.log)(place, Line::Note("taking the template's disk"));
            let mut config = for_snapshot(build.config.clone(), name);
            config.network = Default::default();
            config.secrets.clear();
            let spec = build.node.resolve(&config)?;
            let (client, _owner) = LocalSandbox::start(&build.node, spec, FirstCommand::default()).await?;
            let record = HeldSnapshot::save(&client, Contents::Disk).await?.record;
            build.store_step(&key, &record)?;
            client.remove_running(Cause::Requested).await.map(|()| record)?
        }
    };
    record.meta.settings = meta.settings;
    record.meta.config.env = meta.config.env;
    Ok(record)
}
