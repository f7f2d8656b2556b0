//! A volume in S3. It goes through the same gateway as a sandbox's mount, so both see the same files.

use std::io::{self, ErrorKind, Read, Seek};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use rustix::io::Errno;
use thawbox_guest_protocol::s3::{self, Attributes, Op, Reply, Request};
use thawbox_s3::{Bucket, Gateway, Grant, Precondition, Scope, Service};
use thawbox_store::AtomicFile;

use super::files::{Content, Entry, FILE_MODE, FOLDER_MODE, Files, Kind, join, split};

const PARALLEL_DELETES: usize = 8;
const MAX_LINK: u64 = 4096;
const EXECUTABLE: u32 = 0o111;

pub struct RemoteFiles {
    gateway: Gateway,
    bucket: Arc<Bucket>,
    prefix: String,
}

impl RemoteFiles {
    pub fn new(service: &Arc<Service>, bucket: &str, prefix: String, quota: u64) -> Self {
        let scope = Scope { bucket: bucket.into(), prefix: prefix.clone(), writable: true };
        let grant = Grant { name: String::new(), scope, quota: Some(quota), executable: false };
        // No listing is kept, since the client's next request may go to another server.
        let gateway = Gateway::new(service, None, vec![grant], Duration::ZERO, Arc::new(|_| {}));
        Self { gateway, bucket: Arc::new(Bucket::new(service.clone(), bucket)), prefix }
    }

    fn call(&self, path: &str, op: Op) -> io::Result<Reply> {
        self.call_with(path, op, &mut io::empty())
    }

    fn call_with(&self, path: &str, op: Op, body: &mut (dyn Read + Send)) -> io::Result<Reply> {
        self.gateway.execute(Request { mount: String::new(), path: path.into(), op }, body)
    }

    fn find(&self, path: &str) -> io::Result<s3::Entry> {
        if path.is_empty() {
            return Ok(s3::Entry::Folder);
        }
        match self.call(path, Op::Find)? {
            Reply::Found(entry, _) => Ok(entry),
            _ => Err(Errno::IO.into()),
        }
    }

    fn check_folder(&self, path: &str) -> io::Result<()> {
        if self.find(path)? == s3::Entry::Folder { Ok(()) } else { Err(Errno::NOTDIR.into()) }
    }

    fn content(&self, path: &str, version: String, size: u64) -> Content {
        let bucket = self.bucket.clone();
        let key = format!("{}{path}", self.prefix);
        let read = move |offset, length| {
            let bytes = bucket.read(&key, offset..offset + length, Precondition::Version(&version));
            let bytes = bytes.map_err(io::Error::other)?;
            if bytes.len() as u64 == length { Ok(bytes) } else { Err(Errno::STALE.into()) }
        };
        Content { size, read: Box::new(read) }
    }

    fn describe(&self, path: &str, entry: s3::Entry) -> io::Result<Entry> {
        let s3::Entry::File { version, size, stored, attributes } = entry else {
            return Ok(Entry { kind: Kind::Folder, size: 0, mode: FOLDER_MODE, times: [0; 3], target: None });
        };
        let is_link = attributes.link && (1..=MAX_LINK).contains(&size);
        let target = is_link.then(|| (self.content(path, version, size).read)(0, size)).transpose()?;
        let modified = attributes.modified.unwrap_or(stored);
        Ok(Entry {
            kind: if is_link { Kind::Link } else { Kind::File },
            size,
            mode: if attributes.executable { FILE_MODE | EXECUTABLE } else { FILE_MODE },
            times: [modified, modified, stored].map(|time| time.as_millis().try_into().unwrap_or(u64::MAX)),
            target: target.map(|bytes| String::from_utf8_lossy(&bytes).into()),
        })
    }

    fn delete_all(&self, prefix: &str) -> Result<(), thawbox_s3::Error> {
        let objects = self.bucket.list(prefix)?;
        let delete = |share: &[(String, _)]| {
            share.iter().try_for_each(|(key, _)| self.bucket.delete(&format!("{prefix}{key}")))
        };
        thread::scope(|scope| {
            let shares = objects.chunks(objects.len().div_ceil(PARALLEL_DELETES).max(1));
            let threads = Vec::from_iter(shares.map(|share| scope.spawn(move || delete(share))));
            threads.into_iter().try_for_each(|thread| thread.join().expect("a deletion does not panic"))
        })
    }
}

impl Files for RemoteFiles {
    fn stat(&self, path: &str) -> io::Result<Entry> {
        self.describe(path, self.find(path)?)
    }

    fn list(&self, path: &str, visit: &mut dyn FnMut(&str, Entry) -> io::Result<()>) -> io::Result<()> {
        self.check_folder(path)?;
        let mut place = Some(String::new());
        while let Some(after) = place {
            let Reply::Page { entries, next, .. } = self.call(path, Op::List { after })? else {
                return Err(Errno::IO.into());
            };
            for (name, entry) in entries {
                visit(&name, self.describe(&join(path, &name), entry)?)?;
            }
            place = next;
        }
        Ok(())
    }

    fn open(&self, path: &str) -> io::Result<Content> {
        match self.find(path)? {
            s3::Entry::Folder => Err(Errno::ISDIR.into()),
            s3::Entry::File { attributes: Attributes { link: true, .. }, .. } => {
                Err(io::Error::new(ErrorKind::InvalidInput, "it is a symbolic link"))
            }
            s3::Entry::File { version, size, .. } => Ok(self.content(path, version, size)),
        }
    }

    fn write(&self, path: &str, content: AtomicFile, mode: Option<u32>, may_replace: bool) -> io::Result<()> {
        self.check_folder(split(path).0)?;
        let (base, was_executable) = match self.find(path) {
            Ok(s3::Entry::Folder) => return Err(Errno::ISDIR.into()),
            Ok(_) if !may_replace => return Err(Errno::EXIST.into()),
            Ok(s3::Entry::File { version, attributes, .. }) => (Some(version), attributes.executable),
            Err(error) if error.kind() == ErrorKind::NotFound => (None, false),
            Err(error) => return Err(error),
        };
        let executable = mode.map_or(was_executable, |mode| mode & EXECUTABLE != 0);
        let mut file = content.file();
        file.rewind()?;
        let attributes = Attributes { executable, ..Attributes::default() };
        self.call_with(path, Op::Write { base, size: file.metadata()?.len(), attributes }, &mut file)
            .map(drop)
    }

    fn create_folder(&self, path: &str, _: u32) -> io::Result<()> {
        self.check_folder(split(path).0)?;
        match self.find(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => self.call(path, Op::MakeFolder).map(drop),
            found => found.and(Err(Errno::EXIST.into())),
        }
    }

    fn set_mode(&self, path: &str, mode: u32) -> io::Result<()> {
        let s3::Entry::File { version, attributes, .. } = self.find(path)? else { return Ok(()) };
        let attributes = Attributes { executable: mode & EXECUTABLE != 0, ..attributes };
        self.call(path, Op::Describe { version, attributes }).map(drop)
    }

    fn remove(&self, path: &str) -> io::Result<()> {
        if self.find(path)? != s3::Entry::Folder {
            return self.call(path, Op::Remove).map(drop);
        }
        // A folder that has no marker of its own would vanish with its last key.
        let parent = split(path).0;
        if !parent.is_empty() {
            let marker = format!("{}{parent}/", self.prefix);
            self.bucket.put(&marker, &[], Precondition::Anything).map_err(io::Error::other)?;
        }
        self.delete_all(&format!("{}{}", self.prefix, join(path, ""))).map_err(io::Error::other)
    }
}
