//! HTTP on the guest's loopback, where E2B's code interpreter asks for the sandbox's variables.
//!
//! Each answer comes from the host, so it is right in a clone, and a start does nothing for it.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::time::Duration;

use thawbox_guest_protocol::agent::{BLOCKED_PORT, VARIABLES_PORT};

use crate::failure::Context;
use crate::sys::vsock;
use crate::threads;

const PORT: u16 = 49983;
/// Requests are served in turn, so a client that stalls is given up.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_HEAD_BYTES: u64 = 16 << 10;

pub fn start() -> io::Result<()> {
    let listener =
        TcpListener::bind((Ipv4Addr::LOCALHOST, PORT)).cannot(format_args!("listen on port {PORT}"))?;
    threads::start(move || {
        for client in listener.incoming().flatten() {
            // The client sees its connection end.
            let _ = serve(&client);
        }
    })
}

fn serve(mut client: &TcpStream) -> io::Result<()> {
    client.set_read_timeout(Some(CLIENT_TIMEOUT))?;
    client.set_write_timeout(Some(CLIENT_TIMEOUT))?;
    let lines = BufReader::new(client.take(MAX_HEAD_BYTES)).lines();
    let head = lines
        .take_while(|line| !line.as_ref().is_ok_and(String::is_empty))
        .collect::<io::Result<Vec<_>>>()?;
    let request = Vec::from_iter(head.first().into_iter().flat_map(|line| line.split(' ')));
    let (status, body) = match request[..] {
        ["GET", "/envs", _] => ask_host(VARIABLES_PORT),
        ["GET", "/blocked", _] => ask_host(BLOCKED_PORT),
        _ => ("404 Not Found", Vec::new()),
    };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: application/json\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    client.write_all(&[head.as_bytes(), &body].concat())
}

fn ask_host(port: u32) -> (&'static str, Vec<u8>) {
    let mut json = Vec::new();
    match vsock::connect_to_host(port).and_then(|host| File::from(host).read_to_end(&mut json)) {
        Ok(1..) => ("200 OK", json),
        _ => ("503 Service Unavailable", Vec::new()),
    }
}
