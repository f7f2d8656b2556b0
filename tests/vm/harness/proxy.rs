//! An HTTP proxy on loopback that records requests, and breaks those that it is told to.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

/// What is done to one request.
#[derive(Clone, Copy)]
pub enum Fault {
    None,
    /// It is answered with this status and S3 error code, and never reaches the store.
    Refuse(u16, &'static str),
    /// Its connection is closed, and it never reaches the store.
    Drop,
    /// The store carries it out, but only the first half of the answer's head arrives.
    LoseAnswer,
    /// The answer's last byte is missing.
    Truncate,
    /// The answer is rewritten by this function.
    Rewrite(fn(&mut Vec<u8>)),
}

#[derive(Clone, Debug)]
pub struct Exchange {
    /// Such as `GET /bucket/key?query`.
    pub line: String,
    /// The bodies of a request to STS and of its answer. Others are not kept.
    pub sts: Option<(String, String)>,
    pub answer_bytes: usize,
}

type Plan = Box<dyn FnMut(&str) -> Fault + Send>;

#[derive(Clone)]
pub struct Proxy {
    pub address: String,
    plan: Arc<Mutex<Plan>>,
    log: Arc<Mutex<Vec<Exchange>>>,
}

impl Proxy {
    pub fn start(upstream: String) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let proxy =
            Self { address, plan: Arc::new(Mutex::new(Box::new(|_| Fault::None))), log: Arc::default() };
        let shared = proxy.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let proxy = shared.clone();
                let upstream = upstream.clone();
                thread::spawn(move || proxy.relay(client, &upstream));
            }
        });
        proxy
    }

    /// From now on, `plan` is given each request's [`Exchange::line`].
    pub fn inject(&self, plan: impl FnMut(&str) -> Fault + Send + 'static) {
        *self.plan.lock().unwrap() = Box::new(plan);
    }

    /// Refuses every upload, with an error that is not retried.
    pub fn refuse_uploads(&self) {
        self.inject(
            |line| if line.starts_with("PUT") { Fault::Refuse(403, "AccessDenied") } else { Fault::None },
        );
    }

    pub fn heal(&self) {
        self.inject(|_| Fault::None);
    }

    /// The requests that have come since the last call.
    pub fn take(&self) -> Vec<Exchange> {
        std::mem::take(&mut self.log.lock().unwrap())
    }

    /// As [`Self::take`], but returns only the lines that begin with `start`.
    pub fn take_lines(&self, start: &str) -> Vec<String> {
        self.take().into_iter().map(|exchange| exchange.line).filter(|line| line.starts_with(start)).collect()
    }

    /// Each connection carries one request.
    fn relay(&self, mut client: TcpStream, upstream: &str) -> io::Result<()> {
        let (first, headers, body) = read_request(&client)?;
        let line = first.rsplit_once(' ').map_or("", |(line, _)| line).to_owned();
        let fault = self.plan.lock().unwrap()(&line);
        let mut answer = Vec::new();
        match fault {
            Fault::Drop => {}
            Fault::Refuse(status, code) => {
                let body = format!("<Error><Code>{code}</Code><Message>injected</Message></Error>");
                let head =
                    format!("HTTP/1.1 {status} No\r\nconnection: close\r\ncontent-length: {}", body.len());
                answer = format!("{head}\r\n\r\n{body}").into();
            }
            _ => {
                let mut store = TcpStream::connect(upstream)?;
                // It may refuse before it has read the body.
                let _ = store.write_all(
                    &[format!("{first}\r\n{headers}connection: close\r\n\r\n").as_bytes(), &body].concat(),
                );
                let _ = store.read_to_end(&mut answer);
            }
        }
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let sts = (line == "POST /").then(|| (text(&body), text(&answer)));
        self.log.lock().unwrap().push(Exchange { line, sts, answer_bytes: answer.len() });
        match fault {
            Fault::LoseAnswer => answer.truncate(20),
            Fault::Truncate => drop(answer.pop()),
            Fault::Rewrite(rewrite) => rewrite(&mut answer),
            _ => {}
        }
        client.write_all(&answer)
    }
}

fn read_request(client: &TcpStream) -> io::Result<(String, String, Vec<u8>)> {
    let mut reader = BufReader::new(client);
    let mut lines = reader.by_ref().lines();
    let first = lines.next().ok_or(io::ErrorKind::UnexpectedEof)??;
    let mut headers = String::new();
    let mut length = 0;
    while let Some((name, value)) =
        lines.next().transpose()?.as_deref().and_then(|line| line.split_once(": "))
    {
        let name = name.to_ascii_lowercase();
        length = if name == "content-length" { value.parse().unwrap() } else { length };
        headers += &format!("{name}: {value}\r\n");
    }
    let mut body = vec![0; length];
    reader.read_exact(&mut body)?;
    Ok((first, headers, body))
}
