use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, epoll, poll};
use rustix::fs::{MemfdFlags, memfd_create};

use super::disk::{SLOT_BYTES, SLOTS};
use super::wire::{ON_DISK, Wire};
use super::{ClientQueue, DISK_BYTES, Mux, Relay, Side, WINDOW};

const TIMEOUT: Duration = Duration::from_secs(60);

struct Ends {
    client_queue: Arc<ClientQueue>,
    served: Receiver<UnixStream>,
}

impl Ends {
    fn new() -> Self {
        let (near, far) = UnixStream::pair().unwrap();
        let disk = disk();
        let mut parent = Relay::new(Side::Parent, near.into(), disk.try_clone().unwrap()).unwrap();
        let mut child = Relay::new(Side::Child, far.into(), disk).unwrap();
        let client_queue = parent.client_queue();
        let (serve, served) = mpsc::channel();
        thread::spawn(move || parent.run(drop));
        thread::spawn(move || child.run(|socket| serve.send(socket.into()).unwrap()));
        Self { client_queue, served }
    }

    /// A client's socket and its server's.
    fn connect(&self) -> (UnixStream, UnixStream) {
        let (client, queued) = UnixStream::pair().unwrap();
        self.client_queue.push(queued, Box::new(()));
        let server = self.served.recv_timeout(TIMEOUT).unwrap();
        for socket in [&client, &server] {
            socket.set_read_timeout(Some(TIMEOUT)).unwrap();
            socket.set_write_timeout(Some(TIMEOUT)).unwrap();
        }
        (client, server)
    }

    /// Writes until every buffer on the way is full, and returns how much that took.
    fn stall(&self, mut socket: &UnixStream) -> usize {
        socket.set_nonblocking(true).unwrap();
        let mut total = 0;
        let mut idle_rounds = 0;
        while idle_rounds < 4 {
            match socket.write(&[7; 1 << 16]) {
                Ok(length) => {
                    total += length;
                    idle_rounds = 0;
                }
                Err(error) => {
                    assert_eq!(error.kind(), ErrorKind::WouldBlock);
                    // Another connection's exchange shows that both relays have had their turn.
                    let (client, server) = self.connect();
                    drop(server);
                    assert_eq!(read_all(&client), b"");
                    idle_rounds += 1;
                }
            }
        }
        socket.set_nonblocking(false).unwrap();
        assert!(total > WINDOW);
        total
    }
}

fn disk() -> File {
    let disk = File::from(memfd_create("disk", MemfdFlags::CLOEXEC).unwrap());
    disk.set_len(DISK_BYTES).unwrap();
    disk
}

fn read_all(mut socket: &UnixStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    socket.read_to_end(&mut bytes).unwrap();
    bytes
}

#[test]
fn bytes_arrive_intact_and_each_half_closes_by_itself() {
    let ends = Ends::new();
    let (client, server) = ends.connect();
    let data: Vec<u8> = (0..2_000_000_u32).flat_map(u32::to_le_bytes).collect();
    for (mut from, to) in [(&server, &client), (&client, &server)] {
        thread::scope(|scope| {
            scope.spawn(|| from.write_all(&data).and_then(|()| from.shutdown(Shutdown::Write)).unwrap());
            assert!(read_all(to) == data);
        });
    }
}

#[test]
fn a_server_that_is_not_reading_learns_that_its_client_has_vanished() {
    let ends = Ends::new();
    let (client, server) = ends.connect();
    ends.stall(&client);
    drop(client);
    let mut watched = [PollFd::new(&server, PollFlags::empty())];
    poll(&mut watched, Some(&Timespec::try_from(TIMEOUT).unwrap())).unwrap();
    assert!(watched[0].revents().contains(PollFlags::HUP));
}

#[test]
fn a_slow_client_gets_all_that_a_departed_server_wrote() {
    let ends = Ends::new();
    let (client, server) = ends.connect();
    let written = ends.stall(&server);
    drop(server);
    assert_eq!(read_all(&client).len(), written);
}

#[test]
fn a_blocked_client_learns_that_its_server_has_gone_and_reads_its_last_words() {
    let ends = Ends::new();
    let (mut client, mut server) = ends.connect();
    ends.stall(&client);
    server.write_all(b"full").unwrap();
    drop(server);
    let error = std::io::copy(&mut std::io::repeat(0), &mut client).unwrap_err();
    assert!(matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset), "{error}");
    let mut words = [0; 4];
    client.read_exact(&mut words).unwrap();
    assert_eq!(&words, b"full");
}

#[test]
fn a_request_outlives_the_client_that_sent_it() {
    let ends = Ends::new();
    let (mut client, server) = ends.connect();
    client.write_all(b"request").unwrap();
    drop(client);
    assert_eq!(read_all(&server), b"request");
}

#[test]
fn a_slot_is_not_written_again_until_the_peer_has_read_it() {
    let (near, mut far) = UnixStream::pair().unwrap();
    let epoll = epoll::create(epoll::CreateFlags::CLOEXEC).unwrap();
    let mut wire = Wire::new(Side::Parent, near.into(), disk()).unwrap();
    let mut batch = vec![0; 64 << 10];
    let mut goes_on_disk = |wire: &mut Wire, mut far: &UnixStream| {
        wire.outbox().write_all(&batch).unwrap();
        while wire.flush(&epoll).unwrap() {}
        let mut header = [0; 8];
        far.read_exact(&mut header).unwrap();
        let is_on_disk = u32::from_le_bytes(*header.first_chunk().unwrap()) & ON_DISK != 0;
        if !is_on_disk {
            far.read_exact(&mut batch).unwrap();
        }
        is_on_disk
    };
    assert!((0..SLOTS).all(|_| goes_on_disk(&mut wire, &far)));
    assert!(!goes_on_disk(&mut wire, &far));

    far.write_all([0, 1].map(u32::to_le_bytes).as_flattened()).unwrap();
    assert!(wire.receive(&Mux::blocking(Side::Parent, std::io::sink()), &mut [0; 64]).unwrap());
    assert!(goes_on_disk(&mut wire, &far));
    assert!(!goes_on_disk(&mut wire, &far));
}

#[test]
fn a_batch_that_is_larger_than_a_slot_ends_the_link() {
    let (near, mut far) = UnixStream::pair().unwrap();
    far.write_all([ON_DISK | (SLOT_BYTES as u32 + 1), 0].map(u32::to_le_bytes).as_flattened()).unwrap();
    let error = Relay::new(Side::Parent, near.into(), disk()).unwrap().run(drop).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidData);
}
