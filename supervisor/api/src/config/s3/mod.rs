//! An S3 store, and who uses it.

mod mount;

use std::sync::Arc;
use std::time::Duration;

pub use mount::S3Mount;
pub use mount::{is_bucket, is_folder};
use serde::{Deserialize, Serialize};
use thawbox_protocol::guest::agent;
use thawbox_s3::{CredentialSource, Gateway, Role, Service};
use thawbox_vmm_client::Reporter;

use super::syntax::maps_or_flags;
use super::{Size, Time, Volume};
use crate::Error;

const DEFAULT_REGION: &str = "us-east-1";
const DEFAULT_REFRESH: Duration = Duration::from_secs(2);
const MAX_MOUNTS: usize = 16;
const MAX_ID: usize = 128;

/// Where a sandbox's lasting files and pushed snapshots are. It holds no credentials: those are the
/// process's own, from `AWS_ACCESS_KEY_ID` and its kin or from `~/.aws/credentials`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct S3 {
    /// `http://HOST[:PORT]` or `https://HOST[:PORT]`. The default is AWS.
    pub endpoint: Option<String>,
    /// Where STS is, if not at `endpoint`.
    pub sts_endpoint: Option<String>,
    /// The store's region.
    pub region: Option<String>,
    /// The bucket of every mount that names none.
    pub bucket: Option<String>,
    /// The role from which each mount gets credentials of its own.
    pub role_arn: Option<String>,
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
                check_id(key, id)?;
            }
        }
        service(self)?;
        let mut mounts =
            all_mounts(self).iter().map(|mount| mount.completed(self)).collect::<Result<Vec<_>, _>>()?;
        match mounts.iter_mut().find(|mount| mount.target.as_os_str() == "/private") {
            Some(private) => private.quota = private.quota.or(self.quota),
            None if self.quota.is_some() => return Err(invalid("quota is for /private, which needs a user")),
            None => {}
        }
        check_targets(&mounts, volumes)?;
        match (&self.role_arn, self.sts) {
            (Some(_), Some(false)) => Err(invalid("role_arn cannot be used without STS")),
            (None, None | Some(true)) if !mounts.is_empty() => Err(invalid(
                "mounts need role_arn (--s3-role), so that the store keeps users apart; for a store with no \
                 STS, set sts: false (--s3-no-sts)",
            )),
            _ => Ok(Self { mounts, ..self.clone() }),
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

/// An id becomes part of a key, a policy and a session tag, and must be mere text in each.
fn check_id(key: &str, id: &str) -> Result<(), Error> {
    let is_plain = |next: char| next.is_alphanumeric() || "_.:=+@-".contains(next);
    if id.chars().all(is_plain)
        && !id.contains("..")
        && !id.starts_with('.')
        && (1..=MAX_ID).contains(&id.len())
    {
        return Ok(());
    }
    Err(invalid(&format!(
        "{id:?} is not a valid {key} id: use up to {MAX_ID} bytes of letters, digits and _ . : = + @ -, with \
         no `..` and no `.` first"
    )))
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

/// A client, which has made no connection yet.
pub fn service(store: &S3) -> Result<Service, Error> {
    let region = store.region.as_deref().unwrap_or(DEFAULT_REGION);
    if region.is_empty() || !region.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    {
        return Err(invalid(&format!("{region:?} is not a region")));
    }
    let parse = |text: &Option<String>| text.as_deref().map(str::parse).transpose();
    Ok(Service::new(parse(&store.endpoint)?, parse(&store.sts_endpoint)?, region))
}

/// The gateway that serves the mounts of the sandbox `id`. It makes no request yet.
pub fn gateway(
    store: &S3,
    id: &str,
    credentials: CredentialSource,
    report: Reporter,
) -> Result<Gateway, Error> {
    let service = Arc::new(service(store)?.with_credentials(credentials));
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
    fn an_id_cannot_mean_anything_in_a_key_or_a_policy() {
        for id in
            ["", "a/b", "..", "a..b", ".", "*", "a?", "${aws:userid}", "a\"", "a'", "a b", "a\n", "{org}"]
        {
            let error = settings(id).checked(&[]).unwrap_err().to_string();
            assert!(error.contains("not a valid user id"), "{id:?}: {error}");
        }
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
