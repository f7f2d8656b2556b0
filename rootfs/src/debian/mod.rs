//! The built-in images, which mmdebstrap makes: a small Debian system, and the same with more packages.

mod isolation;

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, thread};

use thawbox_store::{AtomicFile, Blob, Cache, Digest, IoContext, Progress};

use crate::erofs::{WRITER_VERSION, Writer};
use crate::{Error, archive, programs};

const CACHE_KIND: &str = "image";
const LOG_TAIL_LINES: usize = 20;
/// These reach the download. Nothing records them in the image.
const PROXY_VARIABLES: [&str; 3] = ["http_proxy", "https_proxy", "no_proxy"];

const VARIABLES: [(&str, &str); 2] = [
    // Every file gets this time: the day of the release.
    ("SOURCE_DATE_EPOCH", "1754697600"),
    ("CUSTOMIZE", include_str!("customize.sh")),
];

const ARGUMENTS: &[&str] = &[
    "--mode=root",
    "--format=tar",
    "--variant=apt",
    "--architectures=amd64",
    "--include=ca-certificates,curl,git,iproute2,mount,netbase,passwd,procps,sudo",
    "--include=file,jq,less,make,nano,openssh-client,patch,ripgrep,unzip,vim-tiny,wget,xz-utils,zip",
    "--include=python-is-python3,python3,python3-pip,python3-venv",
    // apt still checks signatures. This only keeps the path of a host's keyring out of the sources list.
    "--skip=check/signed-by",
    "--dpkgopt=path-exclude=/usr/share/doc/*",
    "--dpkgopt=path-include=/usr/share/doc/*/copyright",
    "--dpkgopt=path-exclude=/usr/share/info/*",
    "--dpkgopt=path-exclude=/usr/share/locale/*",
    // The sections' folders stay, because some packages fail to install without them.
    "--dpkgopt=path-exclude=/usr/share/man/*/*",
    "--dpkgopt=path-exclude=/usr/lib/python3*/EXTERNALLY-MANAGED",
    // Download as the host's apt does. mmdebstrap deletes this file at the end.
    "--setup-hook=apt-config dump Acquire::http Acquire::https Acquire::Check-Date \
     Acquire::Check-Valid-Until >>\"$MMDEBSTRAP_APT_CONFIG\"",
    // `customize.sh` compiles all Python files at the end, so the packages need not.
    "--essential-hook=ln -s /bin/true \"$1/usr/sbin/py3compile\"",
    "--customize-hook=chroot \"$1\" sh -c \"$CUSTOMIZE\"",
];
const SUITE: &str = "trixie";

/// What sets one built-in image apart.
pub struct Variant {
    /// What listings call the image.
    pub name: &'static str,
    arguments: &'static [&'static str],
}

const DEFAULT: Variant = Variant { name: "default", arguments: &[] };
/// IPython's kernel, the usual libraries for data analysis, and Node.
pub const CODE_INTERPRETER: Variant = Variant {
    name: "code-interpreter",
    arguments: &[
        "--include=nodejs,python3-ipykernel,python3-matplotlib,python3-numpy,python3-pandas,python3-pil",
        "--include=python3-bs4,python3-openpyxl,python3-plotly,python3-requests,python3-scipy,python3-seaborn",
        "--include=python3-nbformat,python3-sklearn,python3-sympy,python3-yaml",
        "--dpkgopt=path-exclude=/usr/lib/python3/dist-packages/pandas/tests/*",
        "--dpkgopt=path-exclude=/usr/lib/python3/dist-packages/scipy/*/tests/*",
        "--dpkgopt=path-exclude=/usr/lib/python3/dist-packages/sklearn/*/tests/*",
        "--dpkgopt=path-exclude=/usr/lib/python3/dist-packages/sympy/*/tests/*",
    ],
};

/// Docker's engine, with Compose and BuildKit.
pub const DOCKER: Variant =
    Variant { name: "docker", arguments: &["--include=docker-buildx,docker-cli,docker-compose,docker.io"] };
/// Chromium, Xfce, and the tools that drive and show them.
pub const GRAPHICAL: Variant = Variant {
    name: "graphical",
    arguments: &[
        "--include=chromium,fonts-dejavu-core,fonts-liberation,fonts-noto-color-emoji,fonts-wqy-microhei",
        "--include=p11-kit-modules,python3-websocket",
        "--include=dbus-x11,mousepad,thunar,xfce4-panel,xfce4-session,xfce4-settings,xfce4-terminal,xfdesktop4,xfwm4",
        "--include=libgtk-3-bin,net-tools,novnc,scrot,x11-utils,x11-xserver-utils,x11vnc,xdg-utils,xdotool,xvfb",
        concat!("--customize-hook=", include_str!("chromium.sh")),
    ],
};

impl Variant {
    /// The image, which is downloaded and built if the cache lacks it.
    pub fn image(&self, cache: &Cache, progress: Progress) -> Result<Blob, Error> {
        cache.get_or_build(CACHE_KIND, &cache_key(self), progress, |work| build(self, cache, work, progress))
    }
}

/// The default image, which is downloaded and built if the cache lacks it.
pub fn default_image(cache: &Cache, progress: Progress) -> Result<Blob, Error> {
    DEFAULT.image(cache, progress)
}

/// The built-in images of this release that the cache has.
pub fn cached_images(cache: &Cache) -> Vec<Digest> {
    let variants = [&DEFAULT, &CODE_INTERPRETER, &DOCKER, &GRAPHICAL];
    variants.into_iter().filter_map(|variant| cache.product(CACHE_KIND, &cache_key(variant))).collect()
}

/// The default image, if it has been built.
pub fn cached_default_image(cache: &Cache) -> Option<Blob> {
    cache.get(CACHE_KIND, &cache_key(&DEFAULT))
}

fn cache_key(variant: &Variant) -> Digest {
    let mut parts = vec![&[WRITER_VERSION][..], SUITE.as_bytes()];
    parts.extend(VARIABLES.map(|(_, value)| value.as_bytes()));
    parts.extend(ARGUMENTS.iter().chain(variant.arguments).map(|argument| argument.as_bytes()));
    Digest::of_parts(&parts)
}

fn build(
    Variant { name, arguments }: &Variant,
    cache: &Cache,
    work: &Path,
    progress: Progress,
) -> Result<Blob, Error> {
    programs::require(programs::missing_for_image())?;
    let mut command = isolation::mmdebstrap(work)?;
    command.args(ARGUMENTS).args(*arguments).args([SUITE, "-"]).envs(VARIABLES);
    command.envs(PROXY_VARIABLES.into_iter().filter_map(|name| Some((name, env::var_os(name)?))));
    progress(&format!("building the {name} image from Debian 13's packages, once: about a minute"));
    let output = cache.blobs().new_file()?;
    convert_output(command, &output, &|step| progress(&format!("{name} image: {step}")))?;
    Ok(cache.blobs().add(output)?)
}

/// Makes an image of the tar stream that `command` prints.
fn convert_output(mut command: Command, output: &AtomicFile, progress: Progress) -> Result<(), Error> {
    let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut child = child.io_context("run", command.get_program())?;
    let (stream, log) = child.stdout.take().zip(child.stderr.take()).expect("both are pipes");
    let (converted, log_tail) = thread::scope(|scope| {
        let follower = scope.spawn(|| follow(log, progress));
        (archive::convert(stream, Writer::new(output)), follower.join().unwrap_or_default())
    });
    let status = child.wait().io_context("wait for", "mmdebstrap")?;
    match converted {
        // Then mmdebstrap failed only because its output was closed.
        Err(error @ Error::Store(_)) => Err(error),
        _ if !status.success() => Err(Error::Program {
            action: "build the image",
            program: "mmdebstrap",
            output: format!("{log_tail}({status})"),
        }),
        converted => converted,
    }
}

/// Reports the steps that mmdebstrap announces, and returns its last lines.
fn follow(log: impl Read, progress: Progress) -> String {
    let mut tail = VecDeque::new();
    for line in BufReader::new(log).split(b'\n').map_while(Result::ok) {
        let line = String::from_utf8_lossy(&line);
        let step = line.strip_prefix("I: ").and_then(|text| text.strip_suffix("..."));
        if let Some(step) = step.filter(|step| !step.starts_with("removing tempdir")) {
            progress(step);
        }
        if tail.len() == LOG_TAIL_LINES {
            tail.pop_front();
        }
        tail.push_back(format!("{line}\n"));
    }
    tail.into_iter().collect()
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;

    #[test]
    fn a_failed_bootstrap_is_an_error_with_its_last_lines_even_after_a_whole_archive() {
        let folder = tempfile::tempdir().unwrap();
        let mut command = programs::command("sh");
        let script = "head -c 1024 /dev/zero; { echo 'I: fetching...'; seq 100; echo 'E: no mirror'; } >&2";
        command.args(["-c", &format!("{script}; exit 3")]);
        let steps = Mutex::new(Vec::new());
        let progress = |step: &str| steps.lock().unwrap().push(step.to_owned());

        let error = convert_output(command, &AtomicFile::new(folder.path()).unwrap(), &progress).unwrap_err();
        let message = error.to_string();
        assert!(message.ends_with("100\nE: no mirror\n(exit status: 3)"), "{message}");
        assert!(!message.contains("fetching"), "{message}");
        assert_eq!(*steps.lock().unwrap(), ["fetching"]);
    }

    #[test]
    fn a_cached_image_is_found_without_a_build() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::new(folder.path().to_owned());
        assert!(cached_default_image(&cache).is_none());
        let stored = crate::image_from_tar(&[0; 1024][..], &cache.blobs()).unwrap().digest;
        cache.set(CACHE_KIND, &cache_key(&DEFAULT), &stored).unwrap();
        assert_eq!(cached_default_image(&cache).unwrap().digest, stored);
        assert_eq!(default_image(&cache, &|step| panic!("{step}")).unwrap().digest, stored);
    }
}
