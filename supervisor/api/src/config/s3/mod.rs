//! An S3 store, and who uses it.

mod id;
mod mount;

use std::sync::Arc;
use std::time::Duration;

pub use mount::S3Mount;
pub use mount::{is_bucket, is_folder};
use serde::{Deserialize, Serialize};
use thawbox_guest_protocol::agent;
use thawbox_s3::{
    CredentialSource, Endpoints, Gateway, Role, Service, StoreSettings, is_region, region_in_env,
    s3_endpoint_in_env, sts_endpoint_in_env,
};
use thawbox_vmm_client::Reporter;

use super::syntax::maps_or_flags;
use super::{Size, Time, Volume};
use crate::Error;

const DEFAULT_REFRESH: Duration = Duration::from_secs(2);
const MAX_MOUNTS: usize = 16;

/// Where a sandbox's lasting files and pushed snapshots are. It holds no credentials: those are the
/// process's own, from wherever AWS's tools would take them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct S3 {
    /// `http://HOST[:PORT]` or `https://HOST[:PORT]`. The default is `AWS_ENDPOINT_URL`, or else AWS.
    pub endpoint: Option<String>,
    /// Where STS is, if not at `endpoint`.
    pub sts_endpoint: Option<String>,
    /// The region to try first. The default is `AWS_REGION`, or else the profile's.
    pub region: Option<String>,
    /// The bucket of every mount that names none.
    pub bucket: Option<String>,
    /// The role from which each mount gets credentials of its own.
    pub role_arn: Option<String>,
    /// What the role's trust policy asks for as `sts:ExternalId`.
    pub external_id: Option<String>,
    /// The KMS key that new objects ask for, where a bucket's default will not do.
    pub kms_key: Option<String>,
    /// Whether to pay for the requests to buckets that ask for that.
    pub requester_pays: Option<bool>,
    /// `false` is for a store with no STS. Only thawbox's own checks then keep a sandbox to its prefixes.
    pub sts: Option<bool>,
    /// Whose sandbox it is. It gets `/private`.
    pub user: Option<String>,
    /// Their organization. It gets `/shared`.
    pub org: Option<String>,
    /// The most that `/private` may hold.
    pub quota: Option<Size>,
    /// How soon what others store shows up.
    pub refresh: Option<Time>,
    /// `false` leaves out `/private`, `/shared` and `/public`.
    pub default_mounts: Option<bool>,
    /// More mounts. One with the target of a default mount takes its place.
    #[serde(deserialize_with = "maps_or_flags")]
    pub mounts: Vec<S3Mount>,
}

impl S3 {
    /// As [`super::Config::or`].
    pub(super) fn or(self, mut fallback: Self) -> Self {
        fallback.mounts.retain(|theirs| self.mounts.iter().all(|ours| ours.target != theirs.target));
        Self {
            endpoint: self.endpoint.or(fallback.endpoint),
            sts_endpoint: self.sts_endpoint.or(fallback.sts_endpoint),
            region: self.region.or(fallback.region),
            bucket: self.bucket.or(fallback.bucket),
            role_arn: self.role_arn.or(fallback.role_arn),
            external_id: self.external_id.or(fallback.external_id),
            kms_key: self.kms_key.or(fallback.kms_key),
            requester_pays: self.requester_pays.or(fallback.requester_pays),
            sts: self.sts.or(fallback.sts),
            user: self.user.or(fallback.user),
            org: self.org.or(fallback.org),
            quota: self.quota.or(fallback.quota),
            refresh: self.refresh.or(fallback.refresh),
            default_mounts: self.default_mounts.or(fallback.default_mounts),
            mounts: [fallback.mounts, self.mounts].concat(),
        }
    }

    /// A valid copy whose `mounts` are complete, the default ones included.
    pub(super) fn checked(&self, volumes: &[Volume]) -> Result<Self, Error> {
        for (key, id) in [("user", &self.user), ("org", &self.org)] {
            if let Some(id) = id {
                id::check(key, id)?;
            }
        }
        let mut mounts =
            all_mounts(self).iter().map(|mount| mount.completed(self)).collect::<Result<Vec<_>, _>>()?;
        match mounts.iter_mut().find(|mount| mount.target.as_os_str() == "/private") {
            Some(private) => private.quota = private.quota.or(self.quota),
            None if self.quota.is_some() => return Err(invalid("quota is for /private, which needs a user")),
            None => {}
        }
        check_targets(&mounts, volumes)?;
        // It is stored, so that a sandbox's unsent writes never go to another store when it is resumed.
        let endpoint = self.endpoint.clone().or_else(|| s3_endpoint_in_env().filter(|_| !mounts.is_empty()));
        settings(&Self { endpoint: endpoint.clone(), ..self.clone() })?;
        match (&self.role_arn, self.sts) {
            (Some(_), Some(false)) => Err(invalid("role_arn cannot be used without STS")),
            (None, None | Some(true)) if !mounts.is_empty() => Err(invalid(
                "mounts need role_arn (--s3-role), so that the store keeps users apart; for a store with no \
                 STS, set sts: false (--s3-no-sts)",
            )),
            _ => Ok(Self { endpoint, mounts, ..self.clone() }),
        }
    }

    fn defaults(&self) -> impl Iterator<Item = S3Mount> {
        let user = self.user.is_some();
        let org = self.org.is_some();
        let read_only = |prefix, target| S3Mount { read_only: true, ..S3Mount::new(prefix, target) };
        // A user with mounts of other buckets, and no bucket of their own, is only a name.
        let applies = (self.bucket.is_some() || self.mounts.is_empty()) && self.default_mounts != Some(false);
        let all = [
            (user, S3Mount::new("users/{user}/", "/private")),
            (org, read_only("orgs/{org}/", "/shared")),
            (user || org, read_only("public/", "/public")),
        ];
        all.into_iter().filter(move |(is_wanted, _)| applies && *is_wanted).map(|(_, mount)| mount)
    }
}

fn check_targets(mounts: &[S3Mount], volumes: &[Volume]) -> Result<(), Error> {
    if mounts.len() > MAX_MOUNTS {
        return Err(invalid(&format!("a sandbox can have at most {MAX_MOUNTS} mounts")));
    }
    for (index, S3Mount { target, .. }) in mounts.iter().enumerate() {
        let others = mounts[..index].iter().map(|mount| &mount.target);
        let mut others = others.chain(volumes.iter().map(|volume| &volume.target));
        if let Some(other) = others.find(|other| other.starts_with(target) || target.starts_with(other)) {
            return Err(invalid(&format!("the mount on {target:?} overlaps the one on {other:?}")));
        }
    }
    Ok(())
}

fn invalid(problem: &str) -> Error {
    Error::Invalid(format!("s3: {problem}"))
}

/// The mounts as they are written, and the default ones whose place none of them takes.
pub fn all_mounts(store: &S3) -> Vec<S3Mount> {
    let is_free = |default: &S3Mount| store.mounts.iter().all(|mount| mount.target != default.target);
    store.mounts.iter().cloned().chain(store.defaults().filter(is_free)).collect()
}

/// Whether the guest can write to any mount.
pub fn is_writable(store: &S3) -> bool {
    all_mounts(store).iter().any(|mount| !mount.read_only)
}

/// The mounts as the guest's agent is told of them. They must have been checked.
pub fn for_guest(store: &S3) -> Vec<agent::S3Mount> {
    store.mounts.iter().map(|mount| mount.for_guest(store)).collect()
}

/// A client, which has made no connection yet. What `store` leaves open, AWS's variables decide.
pub fn service(store: &S3, credentials: CredentialSource) -> Result<Arc<Service>, Error> {
    let endpoint = store.endpoint.clone().or_else(s3_endpoint_in_env);
    service_at_own_endpoint(&S3 { endpoint, ..store.clone() }, credentials)
}

/// Here no endpoint means AWS, whatever the variables say by now.
fn service_at_own_endpoint(store: &S3, credentials: CredentialSource) -> Result<Arc<Service>, Error> {
    let store = S3 {
        sts_endpoint: store.sts_endpoint.clone().or_else(sts_endpoint_in_env),
        region: store.region.clone().or_else(region_in_env),
        ..store.clone()
    };
    Ok(Arc::new(Service::new(settings(&store)?, credentials)))
}

fn settings(store: &S3) -> Result<StoreSettings, Error> {
    if let Some(region) = store.region.as_ref().filter(|region| !is_region(region)) {
        return Err(invalid(&format!("{region:?} is not a region")));
    }
    let is_word = |text: &String| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic());
    for (key, text) in [("kms_key", &store.kms_key), ("external_id", &store.external_id)] {
        if !text.as_ref().is_none_or(is_word) {
            return Err(invalid(&format!("{key} must be ASCII, with no spaces")));
        }
    }
    let parse = |text: &Option<String>| text.as_deref().map(str::parse).transpose();
    Ok(StoreSettings {
        endpoints: Endpoints { s3: parse(&store.endpoint)?, sts: parse(&store.sts_endpoint)? },
        region: store.region.clone(),
        kms_key: store.kms_key.clone(),
        external_id: store.external_id.clone(),
        requester_pays: store.requester_pays == Some(true),
    })
}

/// The gateway that serves the mounts of the sandbox `id`. It makes no request yet.
pub fn gateway(
    store: &S3,
    id: &str,
    credentials: CredentialSource,
    report: Reporter,
) -> Result<Gateway, Error> {
    let service = service_at_own_endpoint(store, credentials)?;
    let role = store.role_arn.clone().map(|arn| Role { arn, session_name: format!("thawbox-{id}") });
    let grants = store.mounts.iter().map(|mount| mount.grant(store)).collect();
    let refresh = store.refresh.map_or(DEFAULT_REFRESH, |time| time.0);
    Ok(Gateway::new(&service, role.as_ref(), grants, refresh, report))
}

/// What the gateway calls `mount`.
pub fn mount_name(mount: &S3Mount, store: &S3) -> String {
    mount.name(store)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(user: &str) -> S3 {
        let [bucket, role_arn, user, org] = ["agents", "role", user, "o7"].map(|text| Some(text.to_owned()));
        S3 { bucket, role_arn, user, org, ..S3::default() }
    }

    #[test]
    fn a_user_and_an_organization_give_three_mounts_which_can_be_replaced() {
        let mounts = vec![S3Mount::new("v2/{org}/{user}", "/private/")];
        let checked = S3 { mounts, ..settings("u@x.example") }.checked(&[]).unwrap();
        let summary =
            |mount: &S3Mount| format!("{} {} {}", mount.prefix, mount.target.display(), mount.read_only);
        assert_eq!(
            checked.mounts.iter().map(summary).collect::<Vec<_>>(),
            ["v2/o7/u@x.example/ /private false", "orgs/o7/ /shared true", "public/ /public true"]
        );
        assert_eq!(checked.checked(&[]).unwrap(), checked);
    }

    #[test]
    fn an_id_of_any_kind_gets_a_folder() {
        assert_eq!(settings("auth0|64f1c2").checked(&[]).unwrap().mounts[0].prefix, "users/auth0..7C64f1c2/");
        let error = settings("u1\n").checked(&[]).unwrap_err().to_string();
        assert!(error.contains("not a valid user id"), "{error}");
    }

    #[test]
    fn mounts_need_a_role_or_an_explicit_setting_and_a_place_of_their_own() {
        let roleless = S3 { role_arn: None, ..settings("u") };
        assert!(roleless.checked(&[]).unwrap_err().to_string().contains("sts: false"));
        S3 { sts: Some(false), ..roleless }.checked(&[]).unwrap();
        let error = settings("u").checked(&[Volume::new(".", "/private/in")]).unwrap_err();
        assert!(error.to_string().contains("overlaps"), "{error}");
    }
}
