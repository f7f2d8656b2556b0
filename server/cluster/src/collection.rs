//! All of the cluster's objects of one kind: a copy that a watch keeps up to date, and writes that compare versions.

use std::collections::{HashMap, VecDeque};
use std::convert::Infallible;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::TryStreamExt;
use kube::api::{
    DeleteParams, ListParams, Patch, PatchParams, PostParams, Preconditions, WatchEvent, WatchParams,
};
use kube::core::{ApiResource, GroupVersionKind, NotUsed, Object};
use kube::{Api, Client, Config};
use serde::{Deserialize, Serialize};
use serde_json::json;
use thawbox_protocol::lock;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::objects::Spec;
use crate::{Error, LOG};

const GROUP: &str = "thawbox.internal";
const VERSION: &str = "v1";
/// Several clusters can share a namespace.
const LABEL: &str = "thawbox.internal/cluster";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const PAGE: u32 = 500;
/// The API server ends a watch after this many seconds, so one that lasts longer has lost its connection.
const WATCH_SECONDS: u32 = 20;
const RETRY_DELAY: Duration = Duration::from_secs(1);
/// For how long this server's own changes are offered to others, whose watches may lag.
const RECENT: Duration = Duration::from_secs(5);
/// For how long a deletion is remembered. No response or event that is older can still arrive.
const TOMBSTONE_LIFE: Duration = Duration::from_secs(120);

/// The API server, and one cluster's place in it.
#[derive(Clone)]
pub struct Kubernetes {
    client: Client,
    cluster: String,
}

impl Kubernetes {
    /// With the pod's service account and namespace. It makes no request.
    pub fn in_pod(cluster: &str) -> Result<Self, Error> {
        let failed =
            |cause: String| Error::Kubernetes { action: "use", resource: "the pod's service account", cause };
        // The process links two providers, so rustls cannot choose. An error says that one has been chosen.
        let _ = tokio_rustls::rustls::crypto::aws_lc_rs::default_provider().install_default();
        let mut config = Config::incluster().map_err(|cause| failed(cause.to_string()))?;
        // A write that is sent again would take its own result for a conflict.
        config.default_retry = false;
        let client = Client::try_from(config).map_err(|cause| failed(cause.to_string()))?;
        Ok(Self { client, cluster: cluster.into() })
    }
}

/// One version of an object.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stored<T> {
    /// The object's name.
    pub name: String,
    /// Its content.
    pub spec: T,
    version: u64,
    /// When this server first saw this version.
    #[serde(skip, default = "Instant::now")]
    pub seen: Instant,
}

/// A write that has succeeded.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Change<T> {
    /// The object is now so.
    Put(Arc<Stored<T>>),
    /// The object with this name is gone, up to and with this version.
    Deleted(String, u64),
}

/// The newest that is known of each object, in whatever order events and responses arrive.
struct Mirror<T> {
    objects: HashMap<String, Arc<Stored<T>>>,
    tombstones: HashMap<String, (u64, Instant)>,
}

impl<T> Mirror<T> {
    fn apply(&mut self, change: Change<T>) {
        match change {
            Change::Put(object) => {
                let known = self.objects.get(&object.name).map(|known| known.version);
                let deleted = self.tombstones.get(&object.name).map(|(version, _)| *version);
                if known.max(deleted) < Some(object.version) {
                    self.objects.insert(object.name.clone(), object);
                }
            }
            Change::Deleted(name, version) => {
                if self.objects.get(&name).is_some_and(|known| known.version <= version) {
                    self.objects.remove(&name);
                }
                let earlier = self.tombstones.get(&name).map_or(0, |(version, _)| *version);
                self.tombstones.insert(name, (version.max(earlier), Instant::now()));
            }
        }
    }
}

/// The objects of one kind. A method that is not `async` reads the copy, which can lag.
pub struct Collection<T: Spec> {
    api: Api<Object<T, NotUsed>>,
    resource: ApiResource,
    cluster: String,
    copy: Mutex<Mirror<T>>,
    own_changes: Mutex<VecDeque<(Instant, Change<T>)>>,
    changed: watch::Sender<()>,
}

impl<T: Spec> Collection<T> {
    /// Lists the objects, and follows them from then on.
    pub async fn open(Kubernetes { client, cluster }: &Kubernetes) -> Result<Arc<Self>, Error> {
        let resource =
            ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(GROUP, VERSION, T::KIND), T::PLURAL);
        let collection = Arc::new(Self {
            api: Api::default_namespaced_with(client.clone(), &resource),
            resource,
            cluster: cluster.clone(),
            copy: Mutex::new(Mirror { objects: HashMap::new(), tombstones: HashMap::new() }),
            own_changes: Mutex::default(),
            changed: watch::Sender::default(),
        });
        let (_, version) = collection.list_with_version().await?;
        tokio::spawn(collection.clone().follow(version));
        Ok(collection)
    }

    /// The object with this name.
    pub fn get(&self, name: &str) -> Option<Arc<Stored<T>>> {
        lock(&self.copy).objects.get(name).cloned()
    }

    /// The objects for which `is_wanted` holds.
    pub fn filter(&self, mut is_wanted: impl FnMut(&Stored<T>) -> bool) -> Vec<Arc<Stored<T>>> {
        lock(&self.copy).objects.values().filter(|object| is_wanted(object)).cloned().collect()
    }

    /// Shows each object to `visit`.
    pub fn for_each(&self, visit: impl FnMut(&Stored<T>)) {
        lock(&self.copy).objects.values().map(|object| &**object).for_each(visit);
    }

    /// Tells of each change to the copy.
    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    /// What this server has changed just now.
    pub fn recent_changes(&self) -> Vec<Change<T>> {
        let changes = lock(&self.own_changes);
        changes.iter().filter(|(time, _)| time.elapsed() < RECENT).map(|(_, change)| change.clone()).collect()
    }

    /// Takes changes into the copy, unless it has later ones.
    pub fn apply(&self, changes: impl IntoIterator<Item = Change<T>>) {
        let mut copy = lock(&self.copy);
        for change in changes {
            copy.apply(change);
        }
        self.changed.send_replace(());
    }

    /// The object as it is now.
    pub async fn fetch(&self, name: &str) -> Result<Option<Arc<Stored<T>>>, Error> {
        let known = self.get(name);
        let found = self.request("get", self.api.get_opt(name)).await?;
        let is_own = |object: &Object<T, NotUsed>| {
            object.metadata.labels.as_ref().and_then(|labels| labels.get(LABEL)) == Some(&self.cluster)
        };
        let found = found.filter(is_own).map(stored).transpose()?;
        let gone = || known.map(|known| Change::Deleted(known.name.clone(), known.version));
        self.apply(found.clone().map(Change::Put).or_else(gone));
        Ok(found)
    }

    /// All objects as they are now.
    pub async fn list(&self) -> Result<Vec<Arc<Stored<T>>>, Error> {
        Ok(self.list_with_version().await?.0)
    }

    /// Makes an object, unless one has that name.
    pub async fn create(&self, name: &str, spec: T) -> Result<Option<Arc<Stored<T>>>, Error> {
        let mut object = Object::new(name, &self.resource, spec);
        object.metadata.labels = Some([(LABEL.into(), self.cluster.clone())].into());
        let created = async {
            match self.api.create(&PostParams::default(), &object).await {
                Err(kube::Error::Api(status)) if status.is_already_exists() => Ok(None),
                created => created.map(Some),
            }
        };
        self.note_write(name, self.request("create", created).await?).await
    }

    /// Replaces the `spec` of this version of an object. If that is not the latest, the copy gets the one that is.
    pub async fn update(&self, object: &Stored<T>, spec: T) -> Result<Option<Arc<Stored<T>>>, Error> {
        let metadata = json!({ "resourceVersion": object.version.to_string() });
        self.patch(&object.name, json!({ "metadata": metadata, "spec": spec })).await
    }

    /// Replaces the `spec` of an object that has no other writer, unless it is gone.
    pub async fn overwrite(&self, name: &str, spec: T) -> Result<Option<Arc<Stored<T>>>, Error> {
        self.patch(name, json!({ "spec": spec })).await
    }

    /// Deletes this version of an object. Says whether the object is gone.
    pub async fn delete(&self, object: &Stored<T>) -> Result<bool, Error> {
        let preconditions = Preconditions { resource_version: Some(object.version.to_string()), uid: None };
        let parameters = DeleteParams::default().preconditions(preconditions);
        let deleted = async {
            match self.api.delete(&object.name, &parameters).await {
                Err(kube::Error::Api(status)) if status.is_conflict() => Ok(false),
                Err(kube::Error::Api(status)) if status.is_not_found() => Ok(true),
                deleted => deleted.map(|_| true),
            }
        };
        if !self.request("delete", deleted).await? {
            return Ok(self.fetch(&object.name).await?.is_none());
        }
        self.note_change(Change::Deleted(object.name.clone(), object.version));
        Ok(true)
    }

    /// Unlike a PUT, it keeps the labels, and the fields of a later release.
    async fn patch(&self, name: &str, patch: serde_json::Value) -> Result<Option<Arc<Stored<T>>>, Error> {
        let patched = async {
            match self.api.patch(name, &PatchParams::default(), &Patch::Merge(patch)).await {
                Err(kube::Error::Api(status)) if status.is_conflict() || status.is_not_found() => Ok(None),
                patched => patched.map(Some),
            }
        };
        self.note_write(name, self.request("patch", patched).await?).await
    }

    async fn note_write(
        &self,
        name: &str,
        written: Option<Object<T, NotUsed>>,
    ) -> Result<Option<Arc<Stored<T>>>, Error> {
        let Some(object) = written.map(stored).transpose()? else {
            return self.fetch(name).await.map(|_| None);
        };
        self.note_change(Change::Put(object.clone()));
        Ok(Some(object))
    }

    fn note_change(&self, change: Change<T>) {
        self.apply([change.clone()]);
        let mut changes = lock(&self.own_changes);
        while changes.pop_front_if(|(time, _)| time.elapsed() > RECENT).is_some() {}
        changes.push_back((Instant::now(), change));
    }

    async fn list_with_version(&self) -> Result<(Vec<Arc<Stored<T>>>, String), Error> {
        let mut parameters = ListParams::default().labels(&self.selector()).limit(PAGE);
        let mut objects = HashMap::new();
        let version = loop {
            let page = self.request("list", self.api.list(&parameters)).await?;
            for object in page.items {
                let object = stored(object)?;
                objects.insert(object.name.clone(), object);
            }
            match page.metadata.continue_.filter(|token| !token.is_empty()) {
                Some(token) => parameters = parameters.continue_token(&token),
                None => break page.metadata.resource_version.unwrap_or_default(),
            }
        };
        let number = parse_version::<T>(&version)?;
        let gone = self.filter(|known| !objects.contains_key(&known.name));
        self.apply(gone.iter().map(|known| Change::Deleted(known.name.clone(), number)));
        self.apply(objects.values().cloned().map(Change::Put));
        Ok((objects.into_values().collect(), version))
    }

    async fn follow(self: Arc<Self>, mut version: String) -> Infallible {
        let mut has_failed = false;
        loop {
            let outcome = self.watch(&mut version).await;
            if let Err(error) = &outcome {
                if !has_failed {
                    tracing::warn!(target: LOG, %error, "watch_failed");
                }
                sleep(RETRY_DELAY).await;
            }
            has_failed = outcome.is_err();
            lock(&self.copy).tombstones.retain(|_, (_, time)| time.elapsed() < TOMBSTONE_LIFE);
        }
    }

    /// One watch, from `version` on.
    async fn watch(&self, version: &mut String) -> Result<(), Error> {
        let parameters = WatchParams::default().labels(&self.selector()).timeout(WATCH_SECONDS);
        let mut events = pin!(self.request("watch", self.api.watch(&parameters, version)).await?);
        let end = tokio::time::Instant::now() + Duration::from_secs(WATCH_SECONDS.into()) + REQUEST_TIMEOUT;
        loop {
            let event =
                tokio::time::timeout_at(end, events.try_next()).await.map_err(|_| silent::<T>("watch"))?;
            let (object, is_deleted) = match event.map_err(|cause| failed::<T>("watch", &cause))? {
                None => return Ok(()),
                Some(WatchEvent::Added(object) | WatchEvent::Modified(object)) => (stored(object)?, false),
                Some(WatchEvent::Deleted(object)) => (stored(object)?, true),
                Some(WatchEvent::Bookmark(bookmark)) => {
                    *version = bookmark.metadata.resource_version;
                    continue;
                }
                // The API server has forgotten that version.
                Some(WatchEvent::Error(_)) => {
                    *version = self.list_with_version().await?.1;
                    return Ok(());
                }
            };
            *version = object.version.to_string();
            self.apply([if is_deleted {
                Change::Deleted(object.name.clone(), object.version)
            } else {
                Change::Put(object)
            }]);
        }
    }

    fn selector(&self) -> String {
        format!("{LABEL}={}", self.cluster)
    }

    async fn request<R>(
        &self,
        action: &'static str,
        request: impl Future<Output = kube::Result<R>>,
    ) -> Result<R, Error> {
        timeout(REQUEST_TIMEOUT, request)
            .await
            .map_err(|_| silent::<T>(action))?
            .map_err(|cause| failed::<T>(action, &cause))
    }
}

fn stored<T: Spec>(Object { metadata, spec, .. }: Object<T, NotUsed>) -> Result<Arc<Stored<T>>, Error> {
    let version = parse_version::<T>(&metadata.resource_version.unwrap_or_default())?;
    Ok(Arc::new(Stored { name: metadata.name.unwrap_or_default(), spec, version, seen: Instant::now() }))
}

/// The versions of one resource are numbers that rise.
fn parse_version<T: Spec>(text: &str) -> Result<u64, Error> {
    let cause = |_| format!("the resourceVersion {text:?} is not a number");
    text.parse().map_err(cause).map_err(|cause| Error::Kubernetes {
        action: "read",
        resource: T::PLURAL,
        cause,
    })
}

fn failed<T: Spec>(action: &'static str, error: &kube::Error) -> Error {
    let cause = match error {
        kube::Error::Api(status) if status.code == 404 => {
            "its CustomResourceDefinition is not installed".into()
        }
        kube::Error::Api(status) => status.message.clone(),
        error => {
            let causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
            causes.last().map(ToString::to_string).unwrap_or_default()
        }
    };
    Error::Kubernetes { action, resource: T::PLURAL, cause }
}

fn silent<T: Spec>(action: &'static str) -> Error {
    Error::Kubernetes { action, resource: T::PLURAL, cause: "the API server does not answer".into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_copy_ends_the_same_in_whatever_order_changes_arrive() {
        let put = |version| {
            Change::Put(Arc::new(Stored { name: "a".into(), spec: (), version, seen: Instant::now() }))
        };
        let deleted = |version| Change::Deleted("a".into(), version);
        let history = [put(1), put(2), deleted(2), deleted(3), put(4), put(5), deleted(5)];
        for (length, expected) in [(2, Some(2)), (3, None), (4, None), (6, Some(5)), (7, None)] {
            for seed in 0..100 {
                let mut changes = history[..length].to_vec();
                fastrand::Rng::with_seed(seed).shuffle(&mut changes);
                let mut copy = Mirror { objects: HashMap::new(), tombstones: HashMap::new() };
                for change in changes {
                    copy.apply(change);
                }
                assert_eq!(copy.objects.get("a").map(|object| object.version), expected, "{length} {seed}");
            }
        }
    }
}
