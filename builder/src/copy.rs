//! `COPY` and `ADD`.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::{Value, json};
use thawbox_api::Error;
use thawbox_api::config::DEFAULT_IMAGE;
use thawbox_copy::{Match, Mode};
use thawbox_state::CachedFile;
use thawbox_vmm_client::spawn_blocking;

use crate::machine::{Machine, Sender, write_blocking};
use crate::recipe::{CommandLine, Copy, Run, Sources};
use crate::stage::{Built, StageBuilder};
use crate::{Base, Context, invalid, owned, run};

const TAR_BLOCK: usize = 512;
/// The memory for decoding. `xz -9` needs half of it.
const MAX_XZ_KIB: u32 = 128 << 10;
/// Its arguments are the URL, the file's name and its SHA-256, which may be empty.
const DOWNLOAD: &str = r#"mkdir /download && cd /download && curl -fsSLg --proto =http,https -o "./$2" "$1" &&
chmod 600 "./$2" && { [ -z "$3" ] || echo "$3  ./$2" | sha256sum --check --quiet; }"#;

/// Files that go to the guest in one stream.
pub enum Parcel {
    /// With the hash of their names, modes and contents.
    Files(Context, Arc<Vec<Match>>, blake3::Hash),
    /// An archive in the context that is unpacked, with its hash.
    Archive(PathBuf, blake3::Hash),
    Stage(Box<Built>, Vec<String>),
    Inline(Vec<(String, String)>),
    /// Its name in the cache, and the prefix of its members.
    Upload(String, String),
}

/// Where a parcel goes. An empty owner or mode leaves the files' own.
pub struct Target<'a> {
    pub path: &'a str,
    pub owner: &'a str,
    pub mode: &'a str,
}

pub fn check_not_git(source: &str) -> Result<(), String> {
    let is_repository = is_url(source) && source.split('#').next().is_some_and(|url| url.ends_with(".git"));
    if is_repository || ["git@", "git://", "ssh://"].iter().any(|scheme| source.starts_with(scheme)) {
        return Err("ADD of a git repository is not supported: use RUN git clone".into());
    }
    Ok(())
}

fn is_url(source: &str) -> bool {
    source.starts_with("http://") || source.starts_with("https://")
}

pub async fn copy(
    stage: &mut StageBuilder<'_>,
    Copy { sources, destination, owner, mode }: &Copy,
) -> Result<(), Error> {
    let optional = |word: &Option<_>| word.as_ref().map_or(Ok(String::new()), |word| stage.expand(word));
    let mut owner = optional(owner)?;
    let mode = optional(mode)?;
    if !mode.is_empty() {
        mode.parse::<Mode>().map_err(invalid)?;
    }
    if owner.is_empty() && matches!(sources, Sources::Upload { .. }) {
        owner = stage.user();
    }
    let expand_all = |words: &[_]| words.iter().map(|word| stage.expand(word)).collect::<Result<Vec<_>, _>>();
    let parcels = match sources {
        Sources::Context { paths, is_add: false, .. } => {
            vec![Parcel::of_context(stage, expand_all(paths)?).await?]
        }
        Sources::Context { paths, is_add: true, checksum } => {
            add(stage, expand_all(paths)?, &optional(checksum)?).await?
        }
        Sources::Stage(index, paths) => {
            vec![Parcel::Stage(stage.earlier[index].clone().into(), expand_all(paths)?)]
        }
        Sources::Inline(files) => {
            let files = files.iter().map(|(name, content)| Ok((name.clone(), stage.expand(content)?)));
            vec![Parcel::Inline(files.collect::<Result<_, Error>>()?)]
        }
        Sources::Upload { name, prefix } => vec![Parcel::Upload(name.clone(), prefix.clone())],
    };
    let named = stage.expand(destination)?;
    let is_folder =
        parcels.len() > 1 || ["", ".", ".."].contains(&named.rsplit('/').next().unwrap_or_default());
    let path = if stage.folder().is_some() { stage.absolute(&named) } else { named };
    let path = if is_folder && !path.is_empty() { path + "/" } else { path };

    let contents = Vec::from_iter(parcels.iter().map(Parcel::identity));
    let description = json!(["copy", contents, path, stage.user(), owner, mode]);
    let Some(key) = stage.unless_cached(description).await else { return Ok(()) };
    stage.machine().await?;
    for parcel in &parcels {
        parcel.deliver(stage, Target { path: &path, owner: &owner, mode: &mode }).await?;
    }
    stage.save(&key).await
}

async fn add(stage: &StageBuilder<'_>, sources: Vec<String>, checksum: &str) -> Result<Vec<Parcel>, Error> {
    let mut parcels = Vec::new();
    for source in sources {
        check_not_git(&source).map_err(invalid)?;
        if is_url(&source) {
            parcels.push(download(stage, &source, checksum).await?);
            continue;
        }
        if !checksum.is_empty() {
            return Err(invalid("--checksum is only for a URL"));
        }
        let context = context_of(stage)?;
        let sorted = spawn_blocking(move || {
            let sort = |found| match context.path_of(&found) {
                path if is_archive(&path)? => {
                    let hash = blake3::Hasher::new().update_reader(File::open(&path)?)?.finalize();
                    Ok(Parcel::Archive(path, hash))
                }
                _ => Parcel::of_matches(context.clone(), vec![found]),
            };
            context.find(&source)?.into_iter().map(sort).collect::<io::Result<Vec<_>>>()
        });
        parcels.extend(sorted.await.map_err(invalid)?);
    }
    Ok(parcels)
}

/// Downloads in a VM of the default image, so that the build's network rules apply.
async fn download(stage: &StageBuilder<'_>, url: &str, checksum: &str) -> Result<Parcel, Error> {
    let digits = checksum.strip_prefix("sha256:").or(checksum.is_empty().then_some(""));
    let digits = digits.ok_or_else(|| invalid("--checksum must begin with sha256:"))?;
    let path = url.split(['?', '#']).next().unwrap_or(url);
    let name = path.splitn(4, '/').nth(3).and_then(|path| path.rsplit('/').next());
    let name = name.filter(|name| !["", ".", ".."].contains(name)).unwrap_or("download");
    let base = Built::new(Base::Image(DEFAULT_IMAGE.into()).provide(stage.build, stage.place).await?);
    let mut helper = StageBuilder::new(stage.build, stage.earlier, base);
    helper.place = stage.place;
    let command = CommandLine::Exec(owned(&["sh", "-c", DOWNLOAD, "sh", url, name, digits]));
    let downloaded = async {
        run::run(&mut helper, &Run::plain(command, None)).await?;
        helper.finish().await
    };
    let built = downloaded.await.map_err(|failure| Error::Guest(failure.without_place()))?;
    Ok(Parcel::Stage(built.into(), owned(&["/download/*"])))
}

fn context_of(stage: &StageBuilder) -> Result<Context, Error> {
    stage.build.context.cloned().ok_or_else(|| invalid("this build has no context to copy from"))
}

fn decompress(file: File) -> io::Result<Box<dyn Read>> {
    let mut magic = [0; 6];
    if file.read_at(&mut magic, 0)? == magic.len() && magic == *b"\xfd7zXZ\0" {
        return Ok(Box::new(lzma_rust2::XzReader::new_mem_limit(BufReader::new(file), true, MAX_XZ_KIB)));
    }
    thawbox_rootfs::decompress(file).map_err(io::Error::other)
}

/// Judges by the file's content, and not by its name. Fails for a compression that is not supported.
fn is_archive(path: &Path) -> io::Result<bool> {
    let mut header = [0; TAR_BLOCK];
    if !path.is_file() || decompress(File::open(path)?)?.read_exact(&mut header).is_err() {
        return Ok(false);
    }
    let stated = tar::Header::from_byte_slice(&header);
    let mut computed = stated.clone();
    computed.set_cksum();
    Ok(stated.cksum().is_ok_and(|sum| computed.cksum().is_ok_and(|own| own == sum)))
}

impl Parcel {
    pub async fn of_context(stage: &StageBuilder<'_>, sources: Vec<String>) -> Result<Self, Error> {
        let context = context_of(stage)?;
        let found = spawn_blocking(move || {
            let matches =
                sources.iter().map(|source| context.find(source)).collect::<io::Result<Vec<_>>>()?;
            Self::of_matches(context, matches.into_iter().flatten().collect())
        });
        found.await.map_err(invalid)
    }

    fn of_matches(context: Context, matches: Vec<Match>) -> io::Result<Self> {
        let mut hasher = blake3::Hasher::new();
        context.pack(&matches, io::sink(), &mut hasher)?;
        Ok(Self::Files(context, matches.into(), hasher.finalize()))
    }

    /// Identifies its content in a cache key.
    pub fn identity(&self) -> Value {
        match self {
            Self::Files(_, _, hash) => json!(["files", hash.to_string()]),
            Self::Archive(_, hash) => json!(["archive", hash.to_string()]),
            Self::Stage(built, paths) => json!(["stage", built.identity(), paths]),
            Self::Inline(files) => json!(["inline", files]),
            Self::Upload(name, prefix) => json!(["upload", name, prefix]),
        }
    }

    /// Unpacks it in the stage's machine, which must be running.
    pub async fn deliver(
        &self,
        stage: &StageBuilder<'_>,
        Target { path, owner, mode }: Target<'_>,
    ) -> Result<(), Error> {
        let prefix = match self {
            Self::Archive(..) => ".",
            Self::Upload(_, prefix) => prefix,
            _ => "",
        };
        let user = stage.user();
        let arguments = ["unpack", path, &user, owner, mode, prefix];
        stage.running().feed_tool(&arguments, |sender| self.send(stage, sender)).await
    }

    async fn send(&self, stage: &StageBuilder<'_>, sender: Sender) -> Result<(), Error> {
        let archive = match self {
            Self::Files(context, matches, hash) => {
                let context = context.clone();
                let matches = Arc::clone(matches);
                let hash = *hash;
                return write_blocking(sender, move |output| {
                    let mut hasher = blake3::Hasher::new();
                    context.pack(&matches, output, &mut hasher)?;
                    // The cache would otherwise hold these files under the key of others.
                    (hasher.finalize() == hash)
                        .then_some(())
                        .ok_or(io::Error::other("the files have changed during the build"))
                })
                .await;
            }
            Self::Stage(built, paths) => {
                let source =
                    Machine::boot(&stage.build.node, &stage.build.config, &built.disk, false).await?;
                let arguments = Vec::from_iter(["pack"].into_iter().chain(paths.iter().map(String::as_str)));
                source.read_from_tool(&arguments, sender).await?;
                return source.stop().await;
            }
            Self::Inline(files) => {
                let files = files.clone();
                return write_blocking(sender, move |output| pack_inline(&files, output)).await;
            }
            Self::Archive(path, _) => File::open(path).map_err(invalid)?,
            Self::Upload(name, _) => {
                let file = stage.build.cache.open(CachedFile::Upload, name);
                file.ok_or_else(|| {
                    invalid("its files have not been uploaded, or are no longer in the cache")
                })?
            }
        };
        write_blocking(sender, move |output| io::copy(&mut decompress(archive)?, output).map(drop)).await
    }
}

fn pack_inline(files: &[(String, String)], output: &mut dyn io::Write) -> io::Result<()> {
    let mut archive = tar::Builder::new(output);
    let mut header = tar::Header::new_gnu();
    header.set_mode(0o644);
    header.set_size(0);
    header.set_mtime(std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
    if files.len() > 1 {
        header.set_entry_type(tar::EntryType::Directory);
        archive.append_data(&mut header, ".", io::empty())?;
    }
    header.set_entry_type(tar::EntryType::Regular);
    for (name, content) in files {
        header.set_size(content.len() as u64);
        archive.append_data(&mut header, name, content.as_bytes())?;
    }
    archive.finish()
}
