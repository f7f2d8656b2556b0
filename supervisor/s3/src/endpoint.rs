//! Where a store and its STS are.

use std::str::FromStr;

use ureq::http::Uri;

use crate::Error;
use crate::credentials::variable;

pub(crate) const DEFAULT_REGION: &str = "us-east-1";
/// The domain of each of AWS's partitions, by how its regions' names begin.
const DOMAINS: [(&str, &str); 7] = [
    ("cn-", "amazonaws.com.cn"),
    ("eusc-", "amazonaws.eu"),
    ("us-iso-", "c2s.ic.gov"),
    ("us-isob-", "sc2s.sgov.gov"),
    ("us-isof-", "csp.hci.ic.gov"),
    ("eu-isoe-", "cloud.adc-e.uk"),
    ("", "amazonaws.com"),
];

/// `SCHEME://HOST[:PORT]`, without a port that the scheme implies.
#[derive(Clone, Debug)]
pub struct Endpoint(String);

impl FromStr for Endpoint {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let origin = |uri: Uri| {
            let scheme = uri.scheme_str()?;
            let authority = uri.authority()?.as_str();
            let implied = [("http", ":80"), ("https", ":443")].into_iter().find(|pair| pair.0 == scheme)?.1;
            let is_bare = uri.path() == "/" && uri.query().is_none() && !authority.contains('@');
            is_bare.then(|| format!("{scheme}://{}", authority.strip_suffix(implied).unwrap_or(authority)))
        };
        // What comes before an `@` may be a password.
        let without_password = || text.rsplit('@').next().unwrap_or_default().to_owned();
        text.parse().ok().and_then(origin).map(Self).ok_or_else(|| Error::BadEndpoint(without_password()))
    }
}

impl Endpoint {
    fn is_aws(&self) -> bool {
        DOMAINS.iter().any(|(_, domain)| self.0.ends_with(&format!(".{domain}")))
    }
}

/// With neither, it is AWS.
#[derive(Clone, Debug, Default)]
pub struct Endpoints {
    /// The store's.
    pub s3: Option<Endpoint>,
    /// That of its STS. The default is the store's own, unless that is one of AWS's.
    pub sts: Option<Endpoint>,
}

impl Endpoints {
    pub(crate) fn bucket_url(&self, bucket: &str, region: &str) -> String {
        match &self.s3 {
            Some(Endpoint(origin)) => format!("{origin}/{bucket}"),
            // AWS's certificate covers only one label before its own name.
            None if bucket.contains('.') => format!("https://s3.{}/{bucket}", aws_domain(region)),
            None => format!("https://{bucket}.s3.{}", aws_domain(region)),
        }
    }

    pub(crate) fn sts_origin(&self, region: &str) -> String {
        match (&self.sts, &self.s3) {
            (Some(Endpoint(origin)), _) => origin.clone(),
            (None, Some(store)) if !store.is_aws() => store.0.clone(),
            // GovCloud's ordinary endpoints of STS are its FIPS ones.
            (None, Some(store)) if store.0.contains("s3-fips.") && !region.starts_with("us-gov-") => {
                format!("https://sts-fips.{}", aws_domain(region))
            }
            _ => format!("https://sts.{}", aws_domain(region)),
        }
    }

    /// One of AWS's endpoints that is named outright has only its own region's buckets.
    pub(crate) fn serves_other_regions(&self) -> bool {
        !self.s3.as_ref().is_some_and(Endpoint::is_aws)
    }

    pub(crate) fn is_aws(&self) -> bool {
        self.s3.as_ref().is_none_or(Endpoint::is_aws)
    }
}

fn aws_domain(region: &str) -> String {
    let (_, domain) =
        DOMAINS.iter().find(|(start, _)| region.starts_with(start)).expect("the last matches all");
    format!("{region}.{domain}")
}

/// What `AWS_ENDPOINT_URL_S3`, or else `AWS_ENDPOINT_URL`, holds.
pub fn s3_endpoint_in_env() -> Option<String> {
    endpoint_variable("AWS_ENDPOINT_URL_S3").or_else(|| endpoint_variable("AWS_ENDPOINT_URL"))
}

/// What `AWS_ENDPOINT_URL_STS` holds.
pub fn sts_endpoint_in_env() -> Option<String> {
    endpoint_variable("AWS_ENDPOINT_URL_STS")
}

fn endpoint_variable(name: &str) -> Option<String> {
    let is_ignored =
        variable("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS").is_some_and(|text| text.eq_ignore_ascii_case("true"));
    variable(name).filter(|_| !is_ignored)
}

/// What `AWS_REGION`, or else `AWS_DEFAULT_REGION`, holds.
pub fn region_in_env() -> Option<String> {
    variable("AWS_REGION").or_else(|| variable("AWS_DEFAULT_REGION"))
}

/// Whether `name` can name a region. It becomes part of a host name.
pub fn is_region(name: &str) -> bool {
    (1..64).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endpoint_is_an_origin_and_an_error_shows_no_password() {
        assert_eq!("https://store.example:443/".parse::<Endpoint>().unwrap().0, "https://store.example");
        for text in ["store:9000", "ftp://store", "http://store/path", "http://me:hunter2@store", ""] {
            let error = text.parse::<Endpoint>().unwrap_err().to_string();
            assert!(error.contains("not an S3 endpoint") && !error.contains("hunter2"), "{error}");
        }
    }

    #[test]
    fn aws_is_addressed_by_bucket_region_and_partition() {
        let url = |bucket, region| Endpoints::default().bucket_url(bucket, region);
        assert_eq!(url("agents", "eu-west-1"), "https://agents.s3.eu-west-1.amazonaws.com");
        assert_eq!(url("a.b", "cn-north-1"), "https://s3.cn-north-1.amazonaws.com.cn/a.b");
        assert_eq!(url("agents", "eusc-de-east-1"), "https://agents.s3.eusc-de-east-1.amazonaws.eu");
    }

    #[test]
    fn only_another_store_is_its_own_sts() {
        let sts = |s3: &str| Endpoints { s3: s3.parse().ok(), sts: None }.sts_origin("us-east-2");
        assert_eq!(sts("http://store.example:9000"), "http://store.example:9000");
        assert_eq!(
            sts("https://s3-fips.us-east-2.amazonaws.com"),
            "https://sts-fips.us-east-2.amazonaws.com"
        );
        for s3 in ["", "https://bucket.vpce-1a2b.s3.us-east-2.vpce.amazonaws.com"] {
            assert_eq!(sts(s3), "https://sts.us-east-2.amazonaws.com");
        }
    }
}
