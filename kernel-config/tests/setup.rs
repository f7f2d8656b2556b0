//! The steps of a build and the cache around them, on a stand-in for Linux that builds at once.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use tempfile::TempDir;
use thawbox_kernel::{Error, Recipe, cached, current, setup};
use thawbox_store::{Blob, Cache};

/// Its "kernel" is an object file that holds its `.config` and its builder's name.
const MAKEFILE: &str = r#"
ifneq ($(words $(CURDIR)),1)
$(error the path holds a space)
endif
tinyconfig:
	echo CONFIG_TINY=y > .config
olddefconfig:
	sed -i /CONFIG_UNMET/d .config
vmlinux:
	@if grep -q CONFIG_BROKEN=y .config; then echo 'a.c: error: broken' >&2; yes '  CC  b.o' | head -99; exit 1; fi
	echo "$$KBUILD_BUILD_USER@$$KBUILD_BUILD_HOST" | cat - .config > payload
	echo '.incbin "payload"' | as -o vmlinux
"#;

struct Host {
    folder: TempDir,
    cache: Cache,
    builds: AtomicU32,
}

impl Host {
    fn new() -> Self {
        Self::with_cache_in("cache")
    }

    fn with_cache_in(name: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let host = Self { cache: Cache::new(folder.path().join(name)), folder, builds: AtomicU32::new(0) };
        fs::create_dir_all(host.path("linux/arch/x86")).unwrap();
        fs::write(host.path("linux/Makefile"), MAKEFILE).unwrap();
        fs::write(host.path("linux/arch/x86/Kconfig"), "config EXTRA\nconfig UNMET\nmenuconfig BROKEN\n")
            .unwrap();
        host.pack();
        host
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn tarball(&self) -> PathBuf {
        self.path("-my: $linux.tar")
    }

    fn pack(&self) {
        let mut tar = Command::new("tar");
        tar.current_dir(&self.folder).arg("-cf").arg(self.tarball()).arg("linux");
        assert!(tar.status().unwrap().success());
    }

    fn count_builds(&self, line: &str) {
        self.builds.fetch_add(line.starts_with("unpacking").into(), Ordering::Relaxed);
    }

    fn builds(&self) -> u32 {
        self.builds.load(Ordering::Relaxed)
    }

    fn setup(&self, fragment: &str) -> Result<Blob, Error> {
        fs::write(self.path("fragment"), fragment).unwrap();
        let recipe = Recipe { source: Some(self.tarball()), fragment: Some(self.path("fragment")) };
        setup(&self.cache, &recipe, &|line| self.count_builds(line))
    }

    fn current(&self) -> Result<Blob, Error> {
        current(&self.cache, &|line| self.count_builds(line))
    }
}

fn holds(kernel: &Blob, text: &str) -> bool {
    String::from_utf8_lossy(&fs::read(&kernel.path).unwrap()).contains(text)
}

#[test]
fn each_source_and_set_of_options_is_built_once() {
    let host = Host::new();
    assert!(cached(&host.cache).is_none());
    let plain = host.setup("").unwrap();
    let extended = host.setup("CONFIG_EXTRA=y").unwrap();
    for text in ["thawbox@thawbox", "CONFIG_TINY=y", "CONFIG_VIRTIO_MMIO=y", "CONFIG_EXTRA=y"] {
        assert!(holds(&extended, text), "{text}");
    }
    assert_eq!(host.current().unwrap().digest, extended.digest);

    host.setup("# nothing but a comment").unwrap();
    assert_eq!((cached(&host.cache).unwrap().digest, host.builds()), (plain.digest, 2));

    fs::write(host.path("linux/patch"), "").unwrap();
    host.pack();
    host.setup("").unwrap();
    assert_eq!(host.builds(), 3);
}

#[test]
fn a_lost_kernel_is_rebuilt_as_chosen_or_not_at_all() {
    let host = Host::new();
    let kernel = host.setup("CONFIG_EXTRA=y").unwrap();
    fs::remove_file(host.path("fragment")).unwrap();
    fs::remove_file(&kernel.path).unwrap();
    assert_eq!(host.current().unwrap().digest, kernel.digest);

    fs::remove_file(host.tarball()).unwrap();
    assert_eq!((host.current().unwrap().digest, host.builds()), (kernel.digest, 2));

    fs::remove_file(&kernel.path).unwrap();
    let error = host.current().unwrap_err().to_string();
    assert!(error.contains("linux.tar") && error.contains("thawbox setup --default-kernel"), "{error}");

    fs::write(host.path("cache/kernel/choice"), "rubbish").unwrap();
    let error = host.current().unwrap_err().to_string();
    assert!(error.contains("is damaged") && error.contains("thawbox setup --default-kernel"), "{error}");
}

#[test]
fn a_failed_setup_names_its_cause_and_keeps_the_earlier_kernel() {
    let host = Host::new();
    let kernel = host.setup("").unwrap();
    let fails = |fragment, cause| {
        let error = host.setup(fragment).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
        assert_eq!(cached(&host.cache).unwrap().digest, kernel.digest);
    };
    fails("\nnonsense", "line 2");
    fails("# CONFIG_EXTRAA is not set", "no option CONFIG_EXTRAA");
    fails("CONFIG_UNMET=y", "CONFIG_UNMET=y became n");
    fails("CONFIG_BROKEN=y", "a.c: error: broken");

    fs::remove_dir_all(host.path("linux/arch")).unwrap();
    host.pack();
    fails("", "does not hold Linux's source");
    fs::write(host.tarball(), "rubbish").unwrap();
    fails("", "cannot unpack");
}

#[test]
fn the_cache_may_be_where_linux_cannot_be_built() {
    let host = Host::with_cache_in("my $(cache)");
    assert!(holds(&host.setup("").unwrap(), "CONFIG_TINY=y"));
}
