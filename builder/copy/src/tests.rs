use std::fs;
use std::io;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;

use tempfile::TempDir;

use super::*;

fn context() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path().join("context");
    fs::create_dir_all(root.join("src/deep")).unwrap();
    for name in ["context/a.txt", "context/b.txt", "context/src/deep/c", "secret"] {
        fs::write(folder.path().join(name), name).unwrap();
    }
    fs::hard_link(root.join("src/deep/c"), root.join("src/d")).unwrap();
    symlink("../secret", root.join("up")).unwrap();
    symlink(folder.path().join("secret"), root.join("src/absolute")).unwrap();
    symlink("/src/deep", root.join("inside")).unwrap();
    folder
}

fn copy(folder: &TempDir, sources: &[&str], to: &str) -> io::Result<()> {
    let root = &folder.path().canonicalize()?.join("context");
    let choose = &|_: &Path, _: &fs::Metadata| Choice::Take;
    let mut matches = Vec::new();
    for source in sources {
        matches.extend(find(root, source, choose)?);
    }
    let mut stream = Vec::new();
    PackOptions { root, choose, keeps_owners: true }.pack(&matches, &mut stream, &mut io::sink())?;
    let path = &format!("{}/{to}", folder.path().display());
    Destination { path, owner: None, mode: None }.unpack(&stream[..], Path::new(""))
}

#[test]
fn files_and_folders_land_where_docker_puts_them() {
    let folder = context();
    for (sources, to, expected) in [
        (&["a.txt"][..], "new/name", "new/name"),
        (&["/a.txt"], "slash/", "slash/a.txt"),
        (&["b.txt"], "slash", "slash/b.txt"),
        (&["*.txt", "missing*"], "many", "many/b.txt"),
        (&["src"], "tree", "tree/deep/c"),
        (&["s*/*/[^a]"], "one", "one"),
        (&["inside"], "followed", "followed/c"),
    ] {
        copy(&folder, sources, to).unwrap();
        assert!(folder.path().join(expected).is_file(), "{sources:?}");
    }
    assert_eq!(folder.path().join("tree/d").metadata().unwrap().nlink(), 2);
    assert!(folder.path().join("tree/absolute").is_symlink());
}

#[test]
fn nothing_outside_the_root_is_found() {
    let folder = context();
    for source in ["../secret", "src/../../secret", "up", "src/absolute"] {
        assert!(copy(&folder, &[source], "out").unwrap_err().to_string().contains(source));
    }
    copy(&folder, &["u*"], "out").unwrap();
    assert_eq!(fs::read_dir(folder.path().join("out")).unwrap().count(), 0);
}

#[test]
fn a_mode_is_octal_or_a_list_of_changes() {
    let apply = |text: &str, is_folder| text.parse::<Mode>().map(|mode| mode.apply(0o640, is_folder)).ok();
    assert_eq!([apply("0755", false), apply("+x", false)], [Some(0o755), Some(0o751)]);
    assert_eq!([apply("u=rwX,go=rX", false), apply("u=rwX,go=rX", true)], [Some(0o644), Some(0o755)]);
    assert_eq!(["", "8", "17777", "u+q", "rwx"].map(|text| apply(text, false)), [None; 5]);
}
