//! Which volumes and S3 prefixes a tenant's sandbox gets.

use std::path::Path;

use thawbox_api::config::s3::all_mounts;
use thawbox_api::config::{Config, S3Mount};

use super::{DEFAULT, SandboxRequest};
use crate::error::ApiError;

/// The folder of a bucket that holds one for each tenant but the default.
const TENANTS: &str = "tenants/";

/// Gives `config` its user's mounts. `own` are those of the tenant's section, which stay as they are written.
pub fn assign(
    config: &mut Config,
    tenant: &str,
    own: &[S3Mount],
    request: &SandboxRequest,
) -> Result<(), ApiError> {
    let store = &mut config.s3;
    // With no store, a user is only a label.
    if store.bucket.is_none() && store.mounts.is_empty() {
        return Ok(());
    }
    for (key, fixed, wanted) in
        [("user", &mut store.user, &request.user), ("org", &mut store.org, &request.org)]
    {
        if fixed.is_some() && wanted.is_some() && fixed != wanted {
            return Err(ApiError::forbidden(format!("the server's settings fix the {key}")));
        }
        *fixed = fixed.take().or(wanted.clone());
    }
    let ids = [("{user}", store.user.is_some()), ("{org}", store.org.is_some())];
    let mut mounts = all_mounts(store);
    mounts.retain(|mount| ids.iter().all(|(mark, is_known)| *is_known || !mount.prefix.contains(mark)));
    for mount in mounts.iter_mut().filter(|mount| tenant != DEFAULT && !own.contains(mount)) {
        if !mount.read_only || ids.iter().any(|(mark, _)| mount.prefix.contains(mark)) {
            mount.prefix = format!("{TENANTS}{tenant}/{}", mount.prefix);
        }
    }
    store.mounts = mounts;
    store.default_mounts = Some(false);
    Ok(())
}

/// Fails if a mount leads to other tenants' files, unless the tenant's own section says so. `config` has been resolved.
pub fn check_apart(config: &Config, tenant: &str, own: &[S3Mount]) -> Result<(), ApiError> {
    let home = format!("{TENANTS}{tenant}/");
    let is_among_tenants = |mount: &S3Mount| mount.prefix.is_empty() || mount.prefix.starts_with(TENANTS);
    let is_meant =
        |mount: &S3Mount| own.iter().any(|own| own.target == mount.target && is_among_tenants(own));
    let strays =
        |mount: &&S3Mount| is_among_tenants(mount) && !mount.prefix.starts_with(&home) && !is_meant(mount);
    match config.s3.mounts.iter().find(strays) {
        Some(S3Mount { target, .. }) => Err(ApiError::forbidden(format!(
            "the mount on {target:?} would reach the files of other tenants"
        ))),
        None => Ok(()),
    }
}

/// A wanted mount's target, and whether it is to be read-only.
fn split(text: &str) -> (&Path, bool) {
    text.strip_suffix(":ro").map_or((Path::new(text), false), |target| (Path::new(target), true))
}

/// Keeps only the `wanted` mounts.
pub fn narrow(config: &mut Config, wanted: &[String]) {
    let mode = |target: &Path| {
        wanted.iter().map(|text| split(text)).filter(|(wanted, _)| *wanted == target).map(|(_, ro)| ro).max()
    };
    config.volumes.retain_mut(|volume| {
        let mode = mode(&volume.target);
        if mode == Some(true) {
            volume.read_only = true;
            volume.cow = false;
            volume.quota = None;
        }
        mode.is_some()
    });
    config.s3.mounts.retain_mut(|mount| mode(&mount.target).inspect(|ro| mount.read_only |= ro).is_some());
}

/// One of the `wanted` mounts that `config` does not have.
pub fn missing<'a>(config: &Config, wanted: &'a [String]) -> Option<&'a String> {
    let targets = || {
        let volumes = config.volumes.iter().map(|volume| &volume.target);
        volumes.chain(config.s3.mounts.iter().map(|mount| &mount.target))
    };
    wanted.iter().find(|text| targets().all(|target| target != split(text).0))
}

/// The quota is for a mount that the sandbox may not have.
pub fn drop_idle_quota(config: &mut Config) {
    if config.s3.mounts.iter().all(|mount| mount.target != Path::new("/private")) {
        config.s3.quota = None;
    }
}
