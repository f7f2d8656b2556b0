//! Sends plain HTTP to a proxy as requests for whole URLs. `ureq` would ask for a tunnel, which most proxies allow only
//! to port 443.

use base64::prelude::{BASE64_STANDARD, Engine};
use ureq::config::Config;
use ureq::http::Uri;
use ureq::unversioned::resolver::{DefaultResolver, ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{
    Buffers, ConnectionDetails, Connector, DefaultConnector, NextTimeout, Transport,
};
use ureq::{Error, Proxy};

/// As a resolver and as a connector, it puts the proxy in the server's place.
#[derive(Clone, Debug)]
pub struct ForwardProxy(pub Proxy);

#[derive(Debug)]
pub struct ForwardTransport {
    inner: Box<dyn Transport>,
    /// `http://HOST[:PORT]` of the server.
    origin: String,
    proxy: Proxy,
    /// Whether the next output begins a request.
    is_idle: bool,
}

impl Resolver for ForwardProxy {
    fn resolve(&self, _: &Uri, config: &Config, timeout: NextTimeout) -> Result<ResolvedSocketAddrs, Error> {
        DefaultResolver::default().resolve(self.0.uri(), config, timeout)
    }
}

impl Connector for ForwardProxy {
    type Out = ForwardTransport;

    fn connect(&self, details: &ConnectionDetails, _: Option<()>) -> Result<Option<Self::Out>, Error> {
        let to_proxy = ConnectionDetails {
            uri: self.0.uri(),
            addrs: details.addrs.clone(),
            current_time: details.current_time.clone(),
            run_connector: details.run_connector.clone(),
            register_shutdown: details.register_shutdown.clone(),
            ..*details
        };
        let origin = format!("http://{}", details.uri.authority().map_or("", |authority| authority.as_str()));
        let inner = DefaultConnector::new().connect(&to_proxy, None)?;
        Ok(inner.map(|inner| ForwardTransport { inner, origin, proxy: self.0.clone(), is_idle: true }))
    }
}

impl ForwardTransport {
    fn authorization(&self) -> String {
        let Some(name) = self.proxy.username() else { return String::new() };
        let pair = format!("{name}:{}", self.proxy.password().unwrap_or_default());
        format!("\r\nproxy-authorization: Basic {}", BASE64_STANDARD.encode(pair))
    }
}

impl Transport for ForwardTransport {
    fn buffers(&mut self) -> &mut dyn Buffers {
        self.inner.buffers()
    }

    fn transmit_output(&mut self, amount: usize, timeout: NextTimeout) -> Result<(), Error> {
        if !std::mem::take(&mut self.is_idle) {
            return self.inner.transmit_output(amount, timeout);
        }
        let head = self.buffers().output()[..amount].to_vec();
        let after = |byte| head.iter().position(|found| *found == byte).ok_or(Error::ConnectionFailed);
        let [path, end] = [after(b' ')? + 1, after(b'\r')?];
        let authorization = self.authorization();
        let head =
            [&head[..path], self.origin.as_bytes(), &head[path..end], authorization.as_bytes(), &head[end..]]
                .concat();
        for part in head.chunks(self.buffers().output().len()) {
            self.buffers().output()[..part.len()].copy_from_slice(part);
            self.inner.transmit_output(part.len(), timeout)?;
        }
        Ok(())
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, Error> {
        self.is_idle = true;
        self.inner.await_input(timeout)
    }

    fn is_open(&mut self) -> bool {
        self.inner.is_open()
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Read, Write};
    use std::net::TcpListener;
    use std::thread;
    use std::time::Duration;

    use crate::{HttpClient, ProxyVariables};

    #[test]
    fn each_request_on_a_connection_names_its_whole_url_and_its_body_is_left_alone() {
        let proxy = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://ann:p%2540s@{}", proxy.local_addr().unwrap());
        let seen = thread::spawn(move || {
            let mut stream = BufReader::new(proxy.accept().unwrap().0);
            [(); 2].map(|()| {
                let head = Vec::from_iter(
                    (&mut stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()),
                );
                let mut body = [0; 4];
                stream.read_exact(&mut body).unwrap();
                stream.get_ref().write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n").unwrap();
                format!("{}, {}, {}", head[0], head[1], body.escape_ascii())
            })
        });
        let client =
            HttpClient::build(Duration::from_secs(60), None, ProxyVariables::of(&[("http_proxy", &url)]));
        let uri = "http://store.invalid:9000/a?b".parse().unwrap();
        for _ in 0..2 {
            assert_eq!(client.agent_for(&uri).unwrap().put(&uri).send("a b\r").unwrap().status(), 200);
        }
        let expected =
            "PUT http://store.invalid:9000/a?b HTTP/1.1, proxy-authorization: Basic YW5uOnAlNDBz, a b\\r";
        assert_eq!(seen.join().unwrap(), [expected; 2]);
    }
}
