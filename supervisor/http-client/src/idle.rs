//! An idle timeout for connections. `ureq` only has deadlines for whole bodies, which a large layer would miss.

use std::time::Duration;

use ureq::Error;
use ureq::unversioned::transport::{Buffers, ConnectionDetails, Connector, NextTimeout, Transport};

/// The longest that one read or write may wait.
#[derive(Clone, Copy, Debug)]
pub struct IdleTimeout(pub Duration);

#[derive(Debug)]
pub struct TimedTransport<T>(T, IdleTimeout);

impl IdleTimeout {
    fn shorten(self, timeout: NextTimeout) -> NextTimeout {
        NextTimeout { after: timeout.after.min(self.0.into()), ..timeout }
    }
}

impl<T: Transport> Connector<T> for IdleTimeout {
    type Out = TimedTransport<T>;

    fn connect(&self, _: &ConnectionDetails, chained: Option<T>) -> Result<Option<Self::Out>, Error> {
        Ok(chained.map(|transport| TimedTransport(transport, *self)))
    }
}

impl<T: Transport> Transport for TimedTransport<T> {
    fn buffers(&mut self) -> &mut dyn Buffers {
        self.0.buffers()
    }

    fn transmit_output(&mut self, amount: usize, timeout: NextTimeout) -> Result<(), Error> {
        self.0.transmit_output(amount, self.1.shorten(timeout))
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, Error> {
        self.0.await_input(self.1.shorten(timeout))
    }

    fn is_open(&mut self) -> bool {
        self.0.is_open()
    }

    fn is_tls(&self) -> bool {
        self.0.is_tls()
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use ureq::Agent;
    use ureq::unversioned::resolver::DefaultResolver;
    use ureq::unversioned::transport::DefaultConnector;

    use super::*;

    #[test]
    fn a_silent_server_is_given_up_on() {
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        let connector = DefaultConnector::new().chain(IdleTimeout(Duration::from_millis(50)));
        let agent = Agent::with_parts(
            Agent::config_builder().proxy(None).build(),
            connector,
            DefaultResolver::default(),
        );
        let result = agent.get(format!("http://{}/", server.local_addr().unwrap())).call();
        assert!(matches!(result, Err(Error::Timeout(_))), "{result:?}");
    }
}
