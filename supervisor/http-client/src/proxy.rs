//! The proxy variables, as curl reads them.

use std::net::IpAddr;

use ipnet::IpNet;
use ureq::Proxy;
use ureq::http::Uri;

/// A proxy, or the name of a variable that holds something else.
type Setting = Option<Result<Proxy, &'static str>>;

pub struct ProxyVariables {
    pub http: Setting,
    pub https: Setting,
    pub no_proxy: NoProxy,
}

/// Hosts that are reached without a proxy: `*`, names with their subdomains, addresses and ranges.
#[derive(Clone, Debug, Default)]
pub struct NoProxy(Vec<String>);

impl ProxyVariables {
    pub fn read(variable: impl Fn(&str) -> Option<String>) -> Self {
        let first = |names: &[&'static str]| {
            names.iter().find_map(|name| Some((*name, variable(name).filter(|value| !value.is_empty())?)))
        };
        let proxy = |names| first(names).map(|(name, value)| parse(value.trim()).ok_or(name));
        Self {
            // In upper case, it is what a CGI program makes of a request's `Proxy` header.
            http: proxy(&["http_proxy", "all_proxy", "ALL_PROXY"]),
            https: proxy(&["https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"]),
            no_proxy: NoProxy::new(&first(&["no_proxy", "NO_PROXY"]).unwrap_or_default().1),
        }
    }
}

fn parse(text: &str) -> Option<Proxy> {
    let (scheme, rest) = text.split_once("://").unwrap_or(("http", text));
    let uri: Uri = format!("{scheme}://{rest}").parse().ok()?;
    let port = if uri.port().is_some() || scheme == "https" { "" } else { ":1080" };
    Proxy::new(&format!("{scheme}://{}{port}", uri.authority()?)).ok()
}

impl NoProxy {
    /// From a list with commas or spaces.
    pub fn new(list: &str) -> Self {
        Self(list.split([',', ' ', '\t']).map(normalize).filter(|entry| !entry.is_empty()).collect())
    }

    /// Whether `host`, a name or an address, is on the list. No name is resolved.
    pub fn matches(&self, host: &str) -> bool {
        let host = normalize(host);
        let covers = |entry: &String| match host.parse::<IpAddr>() {
            Ok(address) => {
                entry.parse() == Ok(address)
                    || entry.parse().is_ok_and(|range: IpNet| range.contains(&address))
            }
            Err(_) => host.strip_suffix(entry).is_some_and(|rest| rest.is_empty() || rest.ends_with('.')),
        };
        self.0 == ["*"] || self.0.iter().any(covers)
    }
}

fn normalize(host: &str) -> String {
    host.trim_start_matches("*.").trim_matches(['.', '[', ']']).to_ascii_lowercase()
}

#[cfg(test)]
impl ProxyVariables {
    pub fn of(pairs: &[(&str, &str)]) -> Self {
        Self::read(|name| pairs.iter().find(|pair| pair.0 == name).map(|pair| pair.1.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_schemes_own_variable_comes_first_and_lower_case_before_upper() {
        let chosen = |pairs| {
            let ProxyVariables { http, https, .. } = ProxyVariables::of(pairs);
            [http, https].map(|setting| match setting {
                Some(Ok(proxy)) => format!("{:?} {}:{}", proxy.protocol(), proxy.host(), proxy.port()),
                other => other.map_or("direct", Result::unwrap_err).into(),
            })
        };
        assert_eq!(
            chosen(&[("ALL_PROXY", "socks5://a"), ("HTTPS_PROXY", "b:3128")]),
            ["Socks5 a:1080", "Http b:3128"]
        );
        assert_eq!(chosen(&[("https_proxy", "http://a:1/"), ("HTTPS_PROXY", "b")]), ["direct", "Http a:1"]);
        assert_eq!(chosen(&[("HTTP_PROXY", "a"), ("https_proxy", "")]), ["direct", "direct"]);
        assert_eq!(chosen(&[("http_proxy", "ftp://a")]), ["http_proxy", "direct"]);
    }

    #[test]
    fn the_exceptions_cover_subdomains_and_ranges() {
        let list = NoProxy::new("*.Corp.example, .lan.,10.0.0.0/8 ,fd00::/8,192.0.2.1");
        for host in ["corp.example", "s3.CORP.example.", "lan", "a.lan", "10.1.2.3", "[fd00::1]", "192.0.2.1"]
        {
            assert!(list.matches(host), "{host}");
        }
        for host in ["notcorp.example", "example", "11.0.0.1", "192.0.2.10", "[fe00::1]"] {
            assert!(!list.matches(host), "{host}");
        }
        assert!(NoProxy::new("*").matches("a.example") && !NoProxy::new("").matches("a.example"));
    }
}
