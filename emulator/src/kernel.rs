//! Debian's stock kernel, with only the modules that the emulated host loads.
//!
//! Everything is decompressed here, once, because doing so under emulation would add seconds to each boot.

use std::fs;
use std::io::{Read, Seek, Write};
use std::path::{Path, PathBuf};

use lzma_rust2::XzReader;
use ruzstd::decoding::StreamingDecoder;
use serde::{Deserialize, Serialize};
use thawbox_guest_protocol::agent::Bytes;
use thawbox_store::{Blob, Cache, Digest, IoContext, Progress};

use crate::Error;
use crate::programs::{APT_CACHE, APT_GET, DPKG_DEB};

/// The kind of the emulated host's kernel in the cache.
pub const KIND: &str = "emulator-kernel";
/// Changes with the layout of [`KernelBundle`].
const FORMAT: &str = "1";
/// What these depend on comes too. ext4 needs crc32c without declaring it.
const MODULES: [&str; 9] = [
    "virtio_pci",
    "virtio_console",
    "virtio_blk",
    "virtio_balloon",
    "9pnet_virtio",
    "9p",
    "crc32c_generic",
    "ext4",
    "kvm_amd",
];

const XZ_MAGIC: &[u8] = b"\xfd7zXZ\0";
const ZSTD_MAGIC: &[u8] = b"\x28\xb5\x2f\xfd";

/// A kernel and its modules. They are cached as one file, so that they always match.
#[derive(Serialize, Deserialize)]
pub(crate) struct KernelBundle {
    /// An ELF file, which QEMU enters through its PVH note.
    pub(crate) kernel: Bytes,
    /// In the order of loading.
    pub(crate) modules: Vec<Bytes>,
}

impl KernelBundle {
    pub(crate) fn read(blob: &Blob) -> Result<Self, Error> {
        let mut bytes = Vec::new();
        let mut file = &blob.file;
        // The cache may have just read it through.
        file.rewind().and_then(|()| file.read_to_end(&mut bytes)).io_context("read", &blob.path)?;
        postcard::from_bytes(&bytes).map_err(|_| thawbox_store::Error::Damaged(blob.path.clone()).into())
    }
}

fn key(series: &str) -> Digest {
    Digest::of_parts(&[FORMAT, series, &MODULES.join(" ")].map(str::as_bytes))
}

/// The [`KernelBundle`] of a series such as 6.12, if it has been fetched.
pub(crate) fn cached(cache: &Cache, series: &str) -> Option<Blob> {
    cache.get(KIND, &key(series))
}

/// The [`KernelBundle`], fetched first if need be.
pub(crate) fn fetch(cache: &Cache, series: &str, progress: Progress) -> Result<Blob, Error> {
    cache.get_or_build(KIND, &key(series), progress, |work| {
        let package = package_name(series)?;
        progress(&format!("downloading {package} for the emulated host"));
        let bundle = unpack(&download(&package, work)?, &package["linux-image-".len()..])?;
        let draft = cache.blobs().new_file()?;
        let bytes = postcard::to_stdvec(&bundle).expect("byte strings can be encoded");
        draft.file().write_all(&bytes).io_context("write", draft.path())?;
        Ok(cache.blobs().add(draft)?)
    })
}

fn package_name(series: &str) -> Result<String, Error> {
    for metapackage in [&format!("linux-image-{series}-amd64"), "linux-image-amd64"] {
        // It fails for a name that it does not know.
        let listing = match APT_CACHE.run("", |command| command.args(["depends", metapackage])) {
            Err(Error::Program { .. }) => continue,
            listing => listing?,
        };
        let mut depends = listing.lines().filter_map(|line| line.trim().strip_prefix("Depends: "));
        if let Some(package) = depends.find(|name| name.starts_with(&format!("linux-image-{series}."))) {
            return Ok(package.to_owned());
        }
    }
    Err(Error::NoKernelPackage(series.into()))
}

/// Returns the folder that holds the package's files.
fn download(package: &str, work: &Path) -> Result<PathBuf, Error> {
    let hint = "check the network and run `apt-get update`";
    APT_GET.run(hint, |command| command.args(["download", package]).current_dir(work))?;
    let archive = fs::read_dir(work).io_context("list", work)?.flatten().next();
    let archive = archive.ok_or_else(|| Error::UnusableKernel("archive".into()))?.file_name();
    let hint = "check that the cache folder's disk has room";
    DPKG_DEB.run(hint, |command| command.arg("--extract").arg(archive).arg("files").current_dir(work))?;
    Ok(work.join("files"))
}

fn unpack(files: &Path, release: &str) -> Result<KernelBundle, Error> {
    let image = files.join(format!("boot/vmlinuz-{release}"));
    let kernel = payload(&fs::read(&image).io_context("read", &image)?).and_then(decompress);
    let kernel = kernel.ok_or_else(|| Error::UnusableKernel("kernel image".into()))?;

    let merged = files.join("usr/lib/modules").join(release);
    let folder = if merged.is_dir() { merged } else { files.join("lib/modules").join(release) };
    let list = |name| fs::read_to_string(folder.join(name)).io_context("read", folder.join(name));
    let mut modules = Modules {
        loadable: list("modules.order")?,
        present: list("modules.builtin")?.lines().map(module_name).collect(),
        folder,
        chosen: Vec::new(),
    };
    MODULES.into_iter().try_for_each(|name| modules.choose(name))?;
    Ok(KernelBundle { kernel: kernel.into(), modules: modules.chosen })
}

/// The compressed kernel in a bzImage, found as the x86 boot protocol describes.
fn payload(image: &[u8]) -> Option<&[u8]> {
    let field = |offset: usize| Some(u32::from_le_bytes(*image.get(offset..)?.first_chunk()?) as usize);
    let setup_sectors = usize::from(*image.get(0x1f1)?);
    let offset = field(0x248)?;
    let length = field(0x24c)?;
    image.get((setup_sectors + 1) * 512 + offset..)?.get(..length)
}

fn decompress(packed: &[u8]) -> Option<Vec<u8>> {
    let mut plain = Vec::new();
    if packed.starts_with(XZ_MAGIC) {
        XzReader::new(packed, false).read_to_end(&mut plain).ok()?;
    } else if packed.starts_with(ZSTD_MAGIC) {
        StreamingDecoder::new(packed).ok()?.read_to_end(&mut plain).ok()?;
    } else {
        plain = packed.to_vec();
    }
    plain.starts_with(b"\x7fELF").then_some(plain)
}

struct Modules {
    folder: PathBuf,
    /// A path on each line, without the suffix of its compression.
    loadable: String,
    /// The names of those that are built in or chosen.
    present: Vec<String>,
    chosen: Vec<Bytes>,
}

impl Modules {
    /// Adds a module after those that it depends on.
    fn choose(&mut self, name: &str) -> Result<(), Error> {
        let name = module_name(name);
        if self.present.contains(&name) {
            return Ok(());
        }
        let module = self.read(&name).ok_or_else(|| Error::UnusableKernel(format!("module {name}")))?;
        self.present.push(name);
        let depends = module.split(|&byte| byte == 0).find_map(|text| text.strip_prefix(b"depends="));
        let depends = String::from_utf8_lossy(depends.unwrap_or_default());
        depends.split_terminator(',').try_for_each(|name| self.choose(name))?;
        self.chosen.push(module.into());
        Ok(())
    }

    fn read(&self, name: &str) -> Option<Vec<u8>> {
        let path = self.loadable.lines().find(|path| module_name(path) == name)?;
        let read = |suffix| fs::read(self.folder.join(format!("{path}{suffix}"))).ok();
        decompress(&[".xz", ".zst", ""].into_iter().find_map(read)?)
    }
}

fn module_name(path: &str) -> String {
    path.rsplit('/').next().unwrap_or(path).trim_end_matches(".ko").replace('-', "_")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bundle_is_read_after_the_cache_has_checked_it() {
        let folder = tempfile::tempdir().unwrap();
        let blobs = Cache::new(folder.path().into()).blobs();
        let bundle = KernelBundle { kernel: Bytes::from("kernel"), modules: Vec::new() };
        let mut draft = blobs.new_file().unwrap();
        draft.write_all(&postcard::to_stdvec(&bundle).unwrap()).unwrap();
        let stored = blobs.add(draft).unwrap();
        stored.break_seal();
        assert_eq!(KernelBundle::read(&blobs.open(&stored.digest).unwrap()).unwrap().kernel, bundle.kernel);
    }
}
