//! The base snapshots of the built-in image. Servers with the same CPU and monitor use the first that one of them has
//! made, so a new pod boots nothing, and a sandbox that moves finds most of its memory on its new node.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;

use serde_bytes::ByteBuf;
use thawbox_api::config::DEFAULT_IMAGE;
use thawbox_cluster::objects::TemplateKind::Base;
use thawbox_cluster::{Error, Pins};
use thawbox_snapshot::Manifest;
use thawbox_store::Digest;
use thawbox_supervisor::images;
use thawbox_vmm_client::{BaseSnapshot, spawn_blocking};

use super::catalog::{Rounds, object_name, spec_of, subject_of};
use super::context::Context;

pub struct Bases {
    context: Arc<Context>,
    /// The built-in one.
    image: Digest,
    /// By key, the cluster's record that this server last took, with its files.
    taken: HashMap<String, (String, Pins)>,
}

impl Bases {
    pub async fn new(context: &Arc<Context>) -> Result<Self, Error> {
        let image = images::open(&context.node, DEFAULT_IMAGE).await?.0.digest;
        Ok(Self { context: context.clone(), image, taken: HashMap::new() })
    }

    pub async fn keep_in_step(mut self) -> Infallible {
        let mut rounds = Rounds::default();
        loop {
            let pushed = self.push().await;
            rounds.end(pushed.and(self.pull().await)).await;
        }
    }

    /// Puts the cluster's in the place of this server's own.
    pub async fn pull(&mut self) -> Result<(), Error> {
        let monitor = &self.context.own.monitor;
        for object in self
            .context
            .templates
            .filter(|object| object.spec.kind == Base && object.spec.monitor == *monitor)
        {
            let Some(key) = Digest::parse(&object.spec.name) else { continue };
            let name = object.spec.name.clone();
            let record = object.spec.record.clone();
            if self.taken.get(&name).is_some_and(|(taken, _)| *taken == record) {
                continue;
            }
            let context = self.context.clone();
            let image = self.image;
            let install = move || {
                let subject = subject_of(Base, &object.spec.name);
                let (bytes, pins) = context.files.download::<ByteBuf>(&object.spec.record, &subject)?;
                let manifest = Manifest::decode(&bytes, &subject).map_err(thawbox_api::Error::from)?;
                if let Some(store) = context.node.cluster_store().filter(|_| manifest.image == image) {
                    store.download(&manifest, &context.node.cache.blobs())?;
                    BaseSnapshot::install(&context.node.cache, &key, &manifest)
                        .map_err(thawbox_api::Error::from)?;
                }
                Ok::<_, Error>(pins)
            };
            self.taken.insert(name, (record, spawn_blocking(install).await?));
        }
        Ok(())
    }

    /// Offers those of which the cluster has none.
    async fn push(&self) -> Result<(), Error> {
        for (key, manifest) in BaseSnapshot::all(&self.context.node.cache) {
            let key = key.to_string();
            let name = object_name(&self.context, Base, &key);
            if manifest.image != self.image || self.context.templates.get(&name).is_some() {
                continue;
            }
            let context = self.context.clone();
            let subject = subject_of(Base, &key);
            let upload = move || {
                let record = ByteBuf::from(manifest.encode());
                context.files.upload(
                    &subject,
                    &record,
                    context.files.pin(&[manifest], &[context.node.cache.blobs()])?,
                )
            };
            let uploaded = spawn_blocking(upload).await?;
            self.context.templates.create(&name, spec_of(&self.context, Base, &key, &uploaded)).await?;
        }
        Ok(())
    }
}
