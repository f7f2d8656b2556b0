//! The flags about S3.

use std::path::PathBuf;

use clap::Args;
use thawbox_sandbox::{Config, S3, S3Mount, Size};

#[derive(Args)]
#[command(next_help_heading = "S3 options")]
pub struct StoreOptions {
    /// The store, as http[s]://HOST[:PORT]; credentials are found as AWS's tools find them [default: $AWS_ENDPOINT_URL, or AWS]
    #[arg(long, value_name = "URL")]
    s3_endpoint: Option<String>,
    /// Its region [default: $AWS_REGION, the profile's, or us-east-1]
    #[arg(long, value_name = "NAME")]
    s3_region: Option<String>,
}

#[derive(Args)]
#[command(next_help_heading = "S3 options")]
pub struct MountOptions {
    #[command(flatten)]
    store: StoreOptions,
    /// The bucket of /private, /shared and /public
    #[arg(long, value_name = "NAME")]
    s3_bucket: Option<String>,
    /// The role from which each mount gets credentials of its own
    #[arg(long, value_name = "ARN")]
    s3_role: Option<String>,
    /// Use your own credentials for every mount, because the store has no STS
    #[arg(long)]
    s3_no_sts: bool,
    /// Whose sandbox it is: mounts users/ID/ on /private, and public/ on /public
    #[arg(long, value_name = "ID")]
    s3_user: Option<String>,
    /// Their organization: mounts orgs/ID/ on /shared
    #[arg(long, value_name = "ID")]
    s3_org: Option<String>,
    /// The most that /private may hold
    #[arg(long, value_name = "SIZE")]
    s3_quota: Option<Size>,
    /// Mount another prefix
    #[arg(long, value_name = "s3://BUCKET/PREFIX:GUEST[:ro]")]
    s3_mount: Vec<S3Mount>,
}

#[derive(Args)]
pub struct TravelOptions {
    /// A YAML or JSON file whose `s3` settings apply, unless flags override them
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    store: StoreOptions,
}

impl TravelOptions {
    pub fn into_settings(self) -> anyhow::Result<S3> {
        let mut flags = Config::default();
        flags.s3 = self.store.into_settings();
        Ok(flags.or(self.config.as_deref().map(Config::load).transpose()?.unwrap_or_default()).s3)
    }
}

impl StoreOptions {
    pub fn into_settings(self) -> S3 {
        let mut settings = S3::default();
        Self { s3_endpoint: settings.endpoint, s3_region: settings.region } = self;
        settings
    }
}

impl MountOptions {
    pub fn into_settings(self) -> S3 {
        let Self { store, s3_bucket, s3_role, s3_no_sts, s3_user, s3_org, s3_quota, s3_mount } = self;
        let mut settings = store.into_settings();
        settings.bucket = s3_bucket;
        settings.role_arn = s3_role;
        settings.sts = s3_no_sts.then_some(false);
        settings.user = s3_user;
        settings.org = s3_org;
        settings.quota = s3_quota;
        settings.mounts = s3_mount;
        settings
    }
}
