//! The claim that names the cluster's folder in S3. That name is drawn at random once, so that no cluster collects
//! another's files. It ends with the id of the cluster's key.

use thawbox_api::id::random_hex;
use thawbox_cluster::objects::{ClaimSpec, Purpose};
use thawbox_cluster::{Collection, EncryptedStore, MasterKey};
use tokio::task::block_in_place;

use super::context::KEY_VARIABLE;
use crate::error::Error;
use crate::settings::ClusterSettings;

pub fn name(settings: &ClusterSettings) -> String {
    format!("store-{}", settings.name)
}

/// The folder's name, and the folder as `open` gives it. Only a cluster that `is_new` can get a new one.
pub async fn open(
    claims: &Collection<ClaimSpec>,
    settings: &ClusterSettings,
    key: &MasterKey,
    is_new: bool,
    open: impl Fn(&str) -> EncryptedStore,
) -> Result<(String, EncryptedStore), Error> {
    let ClusterSettings { name: cluster, storage, .. } = settings;
    let claim = name(settings);
    if is_new && claims.get(&claim).is_none() {
        let folder = format!("{}-{}", random_hex(8)?, key.id());
        block_in_place(|| open(&folder).mark())?;
        create(claims, settings, &folder).await?;
    }
    let Some(folder) = claims.fetch(&claim).await?.and_then(|claim| claim.spec.folder.clone()) else {
        return Err(Error::Invalid(format!(
            "the claim {claim:?} is gone from Kubernetes, and it says where the cluster's sandboxes and templates are: \
             restore it, or delete those too"
        )));
    };
    if !folder.ends_with(&key.id()) {
        return Err(Error::Invalid(format!(
            "{KEY_VARIABLE} is not the key with which the cluster {cluster:?} has stored its sandboxes"
        )));
    }
    let store = open(&folder);
    match block_in_place(|| store.check()) {
        Err(thawbox_cluster::Error::Damaged(_)) => Err(Error::Invalid(format!(
            "{storage} does not have the cluster's folder {folder}: copy that there, or delete the cluster's objects \
             in Kubernetes to start anew"
        ))),
        checked => Ok(checked.map(|()| (folder, store))?),
    }
}

/// Does nothing if there is one.
pub async fn create(
    claims: &Collection<ClaimSpec>,
    settings: &ClusterSettings,
    folder: &str,
) -> Result<(), thawbox_cluster::Error> {
    let spec = ClaimSpec {
        purpose: Purpose::Store,
        folder: Some(folder.into()),
        updated: crate::time::now(),
        ..ClaimSpec::default()
    };
    claims.create(&name(settings), spec).await.map(drop)
}
