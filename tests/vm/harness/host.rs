//! One test's own view of the machine.

use std::cell::{Cell, RefCell};
use std::path::{Path, PathBuf};
use std::{env, fs, thread};

use serde_json::Value;
use tempfile::TempDir;

use super::{Call, Sandbox, lane, store};

const CONSOLE_LINES: usize = 40;

/// A scratch folder, in which `thawbox` runs and keeps its state. Dropping it removes all its sandboxes.
pub struct Host {
    folder: TempDir,
    cache_home: PathBuf,
    owns_cache: bool,
    consoles: Cell<u32>,
    variables: RefCell<Vec<(String, String)>>,
}

impl Host {
    /// Shares the cache of this test's lane, and with it base snapshots and the emulated host.
    pub fn new() -> Self {
        // On the cache's file system, so that images are linked instead of copied.
        let cache_home = lane::cache_home();
        fs::create_dir_all(&cache_home).unwrap();
        let folder = tempfile::Builder::new().prefix("thawbox-test-").tempdir_in(&cache_home).unwrap();
        Self { folder, cache_home, owns_cache: false, consoles: Cell::new(0), variables: RefCell::default() }
    }

    /// Has a cache without base snapshots, and so an emulated host, to itself. Both are slow to fill and start.
    pub fn isolated() -> Self {
        let mut host = Self::new();
        // The user's cache is what the new one is filled from.
        host.cache_home = store::user_cache_home();
        host.call("setup").succeeds();
        host.call("emulate -- true").succeeds();
        host.cache_home = host.path("cache");
        host.owns_cache = true;
        store::seed(&host.cache());
        host
    }

    /// Relative paths on command lines start here too.
    pub fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(relative)
    }

    /// A path under `THAWBOX_HOME`.
    pub fn state(&self, relative: &str) -> PathBuf {
        self.path("home").join(relative)
    }

    /// Its `XDG_CACHE_HOME`.
    pub fn cache_home(&self) -> &Path {
        &self.cache_home
    }

    /// The cache of an isolated host.
    pub fn cache(&self) -> PathBuf {
        assert!(self.owns_cache, "the shared cache is not for tests to change");
        self.path("cache/thawbox")
    }

    pub fn write(&self, relative: &str, content: impl AsRef<[u8]>) {
        let path = self.path(relative);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    #[track_caller]
    pub fn read(&self, relative: &str) -> String {
        fs::read_to_string(self.path(relative)).expect(relative)
    }

    #[track_caller]
    pub fn json(&self, relative: &str) -> Value {
        serde_json::from_str(&self.read(relative)).expect(relative)
    }

    /// Sets a variable for every later call.
    pub fn set_env(&self, name: &str, value: &str) {
        self.variables.borrow_mut().push((name.into(), value.into()));
    }

    /// `thawbox` with these words as its arguments.
    pub fn call(&self, words: &str) -> Call {
        let mut words = words.split_whitespace();
        let verb = words.next();
        let mut call = Call::new().with(|command| command.current_dir(self.folder.path())).args(verb);
        call = call.env("THAWBOX_HOME", self.path("home"));
        // The AWS settings of whoever runs the tests must not be used.
        for (name, _) in env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"AWS_")) {
            call = call.with(|command| command.env_remove(name));
        }
        call = call
            .env("AWS_SHARED_CREDENTIALS_FILE", self.path("credentials"))
            .env("AWS_CONFIG_FILE", self.path("aws"));
        // A store that is down for good would otherwise cost each request 30 s.
        call = call.env("AWS_EC2_METADATA_DISABLED", "true").env("AWS_MAX_ATTEMPTS", "6");
        call = call.with(|command| command.envs(self.variables.borrow().clone()));
        call = call.env("XDG_CACHE_HOME", &self.cache_home);
        if matches!(verb, Some("run" | "create")) {
            self.consoles.set(self.consoles.get() + 1);
            call = call.args(["--console"]).args([self.console_path(self.consoles.get())]);
        }
        call.args(words)
    }

    #[track_caller]
    pub fn create(&self, options: &str) -> Sandbox<'_> {
        self.sandbox(self.call(&format!("create {options}")).succeeds().trim_end())
    }

    pub fn sandbox(&self, id: &str) -> Sandbox<'_> {
        Sandbox { host: self, id: id.to_owned() }
    }

    #[track_caller]
    pub fn sandboxes(&self) -> Vec<Value> {
        self.call("ls --json").rows()
    }

    #[track_caller]
    pub fn snapshots(&self) -> Vec<Value> {
        self.call("snapshot ls --json").rows()
    }

    #[track_caller]
    pub fn snapshot(&self, name: &str) -> Value {
        self.snapshots().into_iter().find(|row| row["name"] == name).expect("the snapshot is listed")
    }

    /// Expects no sandbox to be listed, and none to have left files.
    #[track_caller]
    pub fn assert_no_sandboxes(&self) {
        assert_eq!(self.sandboxes(), [] as [Value; 0]);
        let folders = store::entries(&self.state("sandboxes")).into_iter().filter(|path| path.is_dir());
        assert_eq!(folders.collect::<Vec<_>>(), [] as [PathBuf; 0]);
    }

    /// The console of the latest `run` or `create`.
    pub fn console(&self) -> String {
        self.read_console(self.consoles.get())
    }

    fn console_path(&self, number: u32) -> PathBuf {
        self.path(format!("console-{number}"))
    }

    fn read_console(&self, number: u32) -> String {
        String::from_utf8_lossy(&fs::read(self.console_path(number)).unwrap_or_default()).into_owned()
    }

    fn show_consoles(&self) {
        for number in 1..=self.consoles.get() {
            let console = self.read_console(number);
            let lines: Vec<_> = console.lines().collect();
            if !lines.is_empty() {
                let tail = lines[lines.len().saturating_sub(CONSOLE_LINES)..].join("\n");
                eprintln!("--- console of start {number}\n{tail}");
            }
        }
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        if thread::panicking() {
            self.show_consoles();
        }
        let attempt = |words: &str| self.call(words).start().finish_or_give_up();
        let rows: Vec<Value> = serde_json::from_slice(&attempt("ls --json").stdout).unwrap_or_default();
        for id in rows.iter().filter_map(|row| row["id"].as_str()) {
            attempt(&format!("rm --discard {id}"));
        }
        if self.owns_cache {
            attempt("emulate --stop");
        }
    }
}
