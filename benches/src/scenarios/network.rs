//! Throughput and connection latency, from a guest to a server on this machine's loopback.

use std::io;
use std::net::Ipv4Addr;

use thawbox_sandbox::{Allow, Command, Host};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::report::{Sample, Subject, Unit};
use crate::rounds::Rounds;
use crate::{Error, Plan, Row, Scenario};

const WORKLOAD: &str = include_str!("network.py");
const NAME: &str = "bench.test";
const LARGE_MIB: usize = 32;
const CASES: [(&str, Unit); 3] = [
    ("download", Unit::MebibytesPerSecond),
    ("upload", Unit::MebibytesPerSecond),
    ("connect, ask and be answered", Unit::Milliseconds),
];

/// The supervisor runs on this machine even under emulation, as it does for users.
pub async fn measure(host: &Host, plan: &Plan) -> Result<Vec<Row>, Error> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.map_err(Error::system("listen"))?;
    let port = listener.local_addr().map_err(Error::system("listen"))?.port().to_string();
    let mut config = plan.config.clone();
    config.network.hosts.insert(NAME.into(), Ipv4Addr::LOCALHOST.into());
    config.network.egress.allow.push(Allow::new(format!("{NAME}:{port}"), false));
    let sandbox = &host.start(&config).await?;
    let port = &port;
    let mut rounds = Rounds::default();
    for (case, unit) in CASES {
        rounds.add((Scenario::Network, Subject::Thawbox, case), unit, move || async move {
            let output =
                sandbox.exec(&Command::new(["python3", "-c", WORKLOAD, case, port])).await?.output().await?;
            eprint!("{}", String::from_utf8_lossy(&output.stderr));
            let value = String::from_utf8_lossy(&output.stdout).trim().parse();
            Ok([Sample {
                value: value.or(Err(Error::Command("python3".into(), output.exit.code)))?,
                ..Sample::default()
            }])
        });
    }
    tokio::select! {
        rows = rounds.run(plan.runs, &*host.as_ref().progress) => rows,
        error = serve(listener) => Err(Error::System("serve the guest", error)),
    }
}

async fn serve(listener: TcpListener) -> io::Error {
    loop {
        if let Err(error) = async { answer(listener.accept().await?.0).await }.await {
            return error;
        }
    }
}

async fn answer(mut client: TcpStream) -> io::Result<()> {
    let downloads = client.read_u8().await? == b'd';
    let mut buffer = vec![0; 1 << 20];
    while client.read(&mut buffer).await? > 0 {}
    for piece in if downloads { vec![&buffer[..]; LARGE_MIB] } else { vec![&buffer[..1]] } {
        client.write_all(piece).await?;
    }
    Ok(())
}
