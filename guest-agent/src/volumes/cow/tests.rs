//! The merged tree over two plain folders. The kernel's part is tested in VMs.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::fs::{OFlags, RenameFlags};
use rustix::io::Errno;
use rustix::process::{getgid, getuid};
use tempfile::TempDir;

use super::layers::{Intent, Layers, New};
use super::originals::Version;

struct Volume {
    folder: TempDir,
    layers: Layers,
}

impl Volume {
    /// Each file holds its own path. They are older than the mount unless `are_new`.
    fn new(files: &[&str], are_new: bool) -> Self {
        let folder = TempDir::new().unwrap();
        for name in files {
            let path = folder.path().join("lower").join(name);
            fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, name)).unwrap();
        }
        let disk_folder = File::open(folder.path()).unwrap();
        let lower = File::open(folder.path().join("lower")).unwrap();
        let started =
            if are_new { SystemTime::UNIX_EPOCH } else { SystemTime::now() + Duration::from_secs(3600) };
        Self { layers: Layers::open(disk_folder.as_fd(), lower.into(), started).unwrap(), folder }
    }

    fn host(&self, path: &str) -> PathBuf {
        self.folder.path().join("lower").join(path)
    }

    fn read(&mut self, path: &str) -> String {
        let found = self.layers.find(path.as_ref()).unwrap().unwrap();
        if found.is_upper {
            self.layers.note_copy_read(path.as_ref());
        } else {
            self.layers.note_read(path.as_ref(), &found.stat);
        }
        io::read_to_string(self.layers.tree(&found).open_to_read(path.as_ref()).unwrap()).unwrap()
    }

    fn make(&mut self, path: &str, mode: u32) {
        let new = New { mode, owner: (getuid().as_raw(), getgid().as_raw()), device: 0, link_target: &[] };
        self.layers.make(path.as_ref(), new).unwrap();
    }

    fn write(&mut self, path: &str, content: &str) {
        match self.layers.find(path.as_ref()).unwrap() {
            Some(_) => self.layers.copy_up(path.as_ref(), Intent::Truncate).unwrap(),
            None => self.make(path, libc::S_IFREG | 0o644),
        }
        let mut file = self.layers.upper.open(path.as_ref(), OFlags::WRONLY | OFlags::TRUNC).unwrap();
        file.write_all(content.as_bytes()).unwrap();
    }

    fn rename(&mut self, from: &str, to: &str) {
        self.layers.rename(from.as_ref(), to.as_ref(), RenameFlags::empty()).unwrap();
    }

    fn list(&mut self, path: &str) -> Vec<String> {
        let entries = self.layers.list(path.as_ref()).unwrap();
        entries.into_iter().map(|(entry, _)| entry.name.into_string().unwrap()).collect()
    }

    /// The original, and the guest's version.
    fn versions(&self, path: &str) -> [String; 2] {
        self.layers.versions(path.as_ref()).unwrap().map(|version| match version {
            Version::File(file) => io::read_to_string(file).unwrap(),
            Version::Link(target) => String::from_utf8(target).unwrap(),
            Version::Absent => "(absent)".into(),
            Version::Stamp(_) => "(stamp)".into(),
            Version::Unknown => "(unknown)".into(),
        })
    }
}

#[test]
fn the_original_is_kept_however_a_file_is_replaced() {
    let mut volume = Volume::new(&["truncated", "renamed-over", "recreated", "removed"], false);
    volume.write("truncated", "guest");
    volume.write("draft", "guest");
    volume.rename("draft", "renamed-over");
    volume.layers.remove(Path::new("recreated")).unwrap();
    volume.write("recreated", "guest");
    volume.layers.remove(Path::new("removed")).unwrap();
    for name in ["truncated", "renamed-over", "recreated"] {
        assert_eq!(fs::read_to_string(volume.host(name)).unwrap(), name);
        fs::write(volume.host(name), "the host's").unwrap();
        assert_eq!(volume.versions(name), [name, "guest"]);
    }
    assert_eq!(volume.versions("removed"), ["removed", "(absent)"]);
    assert_eq!(volume.list(""), ["recreated", "renamed-over", "truncated"]);
}

#[test]
fn a_version_that_the_guest_has_not_read_is_not_its_original() {
    let mut volume = Volume::new(&["read", "read-earlier", "unread"], true);
    volume.read("read");
    volume.read("read-earlier");
    fs::write(volume.host("read-earlier"), "changed").unwrap();
    for (name, original) in [("read", "read"), ("read-earlier", "(unknown)"), ("unread", "(unknown)")] {
        volume.write(name, "guest");
        assert_eq!(volume.versions(name), [original, "guest"]);
    }
}

#[test]
fn moving_or_touching_a_file_does_not_count_as_reading_it() {
    let mut volume = Volume::new(&["backed-up", "touched", "appended", "read-later"], true);
    volume.rename("backed-up", "backup");
    volume.layers.copy_up("touched".as_ref(), Intent::Overwrite).unwrap();
    for name in ["appended", "read-later"] {
        volume.layers.copy_up(name.as_ref(), Intent::Edit).unwrap();
        assert_eq!(volume.versions(name), [name, name]);
    }
    volume.read("read-later");
    for name in ["backed-up", "touched", "appended", "read-later"] {
        volume.write(name, "guest");
        assert_eq!(volume.versions(name), [if name == "read-later" { name } else { "(unknown)" }, "guest"]);
    }
}

#[test]
fn a_mode_that_the_host_has_set_is_not_the_originals() {
    let mut volume = Volume::new(&["script"], true);
    volume.read("script");
    volume.layers.copy_up("script".as_ref(), Intent::Edit).unwrap();
    fs::set_permissions(volume.host("script"), fs::Permissions::from_mode(0o755)).unwrap();
    volume.write("script", "guest");
    let [Version::File(original), _] = volume.layers.versions("script".as_ref()).unwrap() else { panic!() };
    assert_eq!(original.metadata().unwrap().permissions().mode() & 0o100, 0);
}

#[test]
fn a_change_that_the_host_has_taken_becomes_the_original() {
    let mut volume = Volume::new(&["old"], true);
    volume.read("old");
    for name in ["old", "new"] {
        volume.write(name, "first");
        fs::write(volume.host(name), "first").unwrap();
        volume.write(name, "second");
        assert_eq!(volume.versions(name), ["first", "second"]);
    }
}

#[test]
fn a_remade_folder_hides_only_what_the_guest_removed() {
    let mut volume = Volume::new(&["folder/old"], false);
    assert_eq!(volume.layers.remove(Path::new("folder")), Err(Errno::NOTEMPTY));
    for path in ["folder/old", "folder"] {
        volume.layers.remove(path.as_ref()).unwrap();
    }
    fs::write(volume.host("folder/added"), "host").unwrap();
    assert!(volume.list("").is_empty());
    volume.make("folder", libc::S_IFDIR | 0o755);
    assert_eq!(volume.list("folder"), ["added"]);
    assert_eq!(volume.versions("folder/added"), ["(absent)", "(absent)"]);
}

#[test]
fn a_moved_folder_takes_all_that_it_holds() {
    let mut volume = Volume::new(&["folder/inner/file", "leaf"], false);
    volume.write("folder/new", "guest");
    volume.layers.remove(Path::new("leaf")).unwrap();
    volume.rename("folder", "leaf");
    assert_eq!(
        (volume.list(""), volume.list("leaf").join(" ")),
        (vec!["leaf".to_owned()], "inner new".to_owned())
    );
    assert_eq!(volume.versions("folder/inner/file"), ["folder/inner/file", "(absent)"]);
    assert_eq!(volume.versions("leaf/inner/file"), ["(absent)", "folder/inner/file"]);
    assert_eq!(volume.versions("leaf"), ["leaf", "(absent)"]);
}

#[test]
fn a_large_file_is_removed_without_a_copy() {
    let mut volume = Volume::new(&["large"], false);
    File::create(volume.host("large")).unwrap().set_len(1 << 30).unwrap();
    volume.layers.remove(Path::new("large")).unwrap();
    assert_eq!(volume.versions("large"), ["(stamp)", "(absent)"]);
}
