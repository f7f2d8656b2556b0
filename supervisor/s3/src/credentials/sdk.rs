//! Asks AWS's SDK, which knows profiles, SSO, `credential_process`, web identity, containers and instances.

use std::error::Error as _;
use std::net::IpAddr;
use std::pin::pin;
use std::time::Duration;
use std::{env, fs, io, thread};

use aws_config::meta::region::{ProvideRegion, RegionProviderChain};
use aws_config::profile::ProfileFileRegionProvider;
use aws_config::{BehaviorVersion, Region};
use aws_credential_types::Credentials;
use aws_credential_types::provider::ProvideCredentials;
use aws_credential_types::provider::error::CredentialsError;
use aws_runtime::env_config::file::{EnvConfigFileKind, EnvConfigFiles};
use aws_smithy_runtime_api::client::http::{
    HttpConnector, HttpConnectorFuture, SharedHttpConnector, http_client_fn,
};
use aws_smithy_runtime_api::client::orchestrator::{HttpRequest, HttpResponse};
use aws_smithy_runtime_api::client::result::ConnectorError;
use aws_smithy_types::body::SdkBody;
use rustix::process::{Pid, Signal, kill_process};
use ureq::http::{HeaderValue, Method, Uri};

use super::variable;
use crate::Error;
use crate::endpoint::{DEFAULT_REGION, region_in_env};
use crate::response::printable;
use crate::service::http_client;

/// For all sources together, a `credential_process` included.
const TIMEOUT: Duration = Duration::from_secs(60);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// It blocks. The SDK would look for the `container_token` in this process's environment, which has no secrets.
pub fn credentials(container_token: Option<String>) -> Result<Credentials, Error> {
    let files = profile_files()?;
    let http = http_client_fn(move |settings, _| {
        let timeout = settings.read_timeout().unwrap_or(REQUEST_TIMEOUT);
        SharedHttpConnector::new(Connector { timeout, container_token: container_token.clone() })
    });
    // The SDK would also ask the instance for its region, and so take twice as long to fail anywhere else.
    let region = RegionProviderChain::first_try(region_in_env().map(Region::new))
        .or_else(ProfileFileRegionProvider::builder().profile_files(files.clone()).build())
        .or_else(DEFAULT_REGION);
    let found = run(async {
        let loader = aws_config::defaults(BehaviorVersion::latest()).http_client(http).profile_files(files);
        let provider = loader.region(region).load().await.credentials_provider();
        provider.expect("the default has a provider").provide_credentials().await
    });
    match found.map_err(|cause| Error::Credentials(cause.to_string()))? {
        Ok(credentials) => Ok(credentials),
        Err(CredentialsError::CredentialsNotLoaded(_)) => Err(Error::NoCredentials(profile())),
        Err(error) => {
            let causes = std::iter::successors(error.source(), |cause| (*cause).source());
            let mut causes = Vec::from_iter(causes.map(ToString::to_string));
            causes.dedup();
            Err(Error::Credentials(printable(&causes.join(": "))))
        }
    }
}

/// The region of the profile, if it can be read.
pub fn profile_region() -> Option<String> {
    let provider = ProfileFileRegionProvider::builder().profile_files(profile_files().ok()?).build();
    Some(run(async { provider.region().await }).ok()??.to_string())
}

fn profile() -> String {
    variable("AWS_PROFILE").unwrap_or("default".into())
}

/// On a thread and a runtime of its own, since the caller may be on another runtime's.
fn run<T: Send>(work: impl Future<Output = T> + Send) -> io::Result<T> {
    run_within(TIMEOUT, work)
}

fn run_within<T: Send>(limit: Duration, work: impl Future<Output = T> + Send) -> io::Result<T> {
    let limited = async { tokio::time::timeout(limit, pin!(work)).await.inspect_err(|_| kill_children()) };
    let drive =
        || Ok(tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(limited)?);
    thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, drive)?.join().expect("the SDK does not panic")
    })
}

/// The SDK would leave a `credential_process` that hangs behind, at each attempt.
fn kill_children() {
    let children = fs::read_to_string("/proc/thread-self/children").unwrap_or_default();
    for child in children.split_whitespace().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)) {
        let _ = kill_process(child, Signal::KILL);
    }
}

/// The SDK would pass over a file that it cannot read, stumble on a byte order mark, and not say where a mistake is.
fn profile_files() -> Result<EnvConfigFiles, Error> {
    let home = env::home_dir().unwrap_or_default();
    let mut files = EnvConfigFiles::builder();
    for (kind, name, default) in [
        (EnvConfigFileKind::Config, "AWS_CONFIG_FILE", "~/.aws/config"),
        (EnvConfigFileKind::Credentials, "AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
    ] {
        let path = variable(name).unwrap_or(default.into());
        let path = path.strip_prefix("~/").map_or(path.clone().into(), |rest| home.join(rest));
        let text = match fs::read_to_string(&path) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => String::new(),
            text => text.map_err(|cause| Error::CredentialsFile(path.clone(), cause))?,
        };
        let text = text.trim_start_matches('\u{feff}');
        let alone = EnvConfigFiles::builder().with_contents(kind, text).build();
        let parsed = run(async {
            aws_config::profile::load(&Default::default(), &Default::default(), &alone, None).await
        });
        if let Ok(Err(error)) = parsed {
            let cause = error
                .source()
                .unwrap_or(&error)
                .to_string()
                .replace("error parsing  on ", "")
                .replace("\n ", "");
            return Err(Error::CredentialsFile(path, io::Error::other(printable(&cause))));
        }
        files = files.with_contents(kind, text);
    }
    Ok(files.build())
}

/// Makes the SDK's requests with thawbox's own certificates and proxies. It blocks the SDK's thread.
struct Connector {
    timeout: Duration,
    container_token: Option<String>,
}

impl std::fmt::Debug for Connector {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("Connector")
    }
}

impl HttpConnector for Connector {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        HttpConnectorFuture::ready(self.send(request).map_err(ConnectorError::io))
    }
}

impl Connector {
    fn send(&self, request: HttpRequest) -> Result<HttpResponse, Box<dyn std::error::Error + Send + Sync>> {
        let (mut head, body) = request.try_into_http1x()?.into_parts();
        let container =
            variable("AWS_CONTAINER_CREDENTIALS_FULL_URI").and_then(|uri| uri.parse::<Uri>().ok());
        if let Some(token) = self.container_token.as_deref().filter(|_| container.as_ref() == Some(&head.uri))
        {
            head.headers.entry("authorization").or_insert(HeaderValue::from_str(token)?);
        }
        let client = http_client(self.timeout);
        let agent =
            if is_of_this_host(&head.uri) { client.without_proxy() } else { client.agent_for(&head.uri)? };
        let response = match head.method {
            Method::GET => agent.run(ureq::http::Request::from_parts(head, ())),
            _ => agent.run(ureq::http::Request::from_parts(head, body.bytes().unwrap_or_default())),
        };
        let (head, mut body) = response?.into_parts();
        Ok(ureq::http::Response::from_parts(head, SdkBody::from(body.read_to_vec()?)).try_into()?)
    }
}

/// Whether it is a metadata service. Through a proxy, that would be the proxy's own.
fn is_of_this_host(uri: &Uri) -> bool {
    match uri.host().unwrap_or_default().trim_matches(['[', ']']).parse() {
        Ok(IpAddr::V4(address)) => address.is_link_local(),
        Ok(IpAddr::V6(address)) => address.segments().starts_with(&[0xfd00, 0xec2]),
        Err(_) => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_helper_that_outlasts_the_time_limit_is_killed() {
        let mut helper = None;
        let work = async {
            helper = Some(std::process::Command::new("sleep").arg("60").spawn().unwrap());
            std::future::pending::<()>().await;
        };
        assert_eq!(run_within(Duration::ZERO, work).unwrap_err().kind(), io::ErrorKind::TimedOut);
        assert_eq!(helper.unwrap().wait().unwrap().code(), None);
    }

    #[test]
    fn no_metadata_service_is_asked_through_a_proxy() {
        let hosts = [
            "169.254.169.254",
            "169.254.170.23",
            "[fd00:ec2::254]",
            "sts.us-east-1.amazonaws.com",
            "10.0.0.1",
        ];
        let is_direct = hosts.map(|host| is_of_this_host(&format!("http://{host}/").parse().unwrap()));
        assert_eq!(is_direct, [true, true, true, false, false]);
    }
}
