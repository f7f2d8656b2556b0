//! QEMU with KVM, and virtiofsd in its default cache mode, with thawbox's kernel, image and size.
//!
//! The guest has no agent. It runs one command as init, whose input and output are the serial port.

mod pvh;

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use tempfile::TempDir;
use thawbox_store::IoContext;
use thawbox_vmm_client::BootSpec;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};
use tokio::time::timeout;

use crate::{Error, QemuPrograms};

/// Where the guest finds the shared folder.
pub const TARGET: &str = "/mnt";
const TIMEOUT: Duration = Duration::from_secs(300);
const SOCKET: &str = "socket";
const KERNEL: &str = "kernel";
const IMAGE: &str = "image";
const STDERR: &str = "stderr";

/// Its default sandbox needs `pivot_root`, which fails in the root that the emulated host gives to commands.
const SERVER_OPTIONS: &str = "--fd=0 -o sandbox=chroot";
/// The kernel has neither PCI nor ACPI.
const OPTIONS: &str = "-nodefaults -no-user-config -no-reboot -display none -nic none -serial stdio \
    -accel kvm -cpu host -machine microvm,acpi=off,memory-backend=memory -global virtio-mmio.force-legacy=false \
    -device virtio-blk-device,drive=image -device vhost-user-fs-device,chardev=server,tag=share";
const KERNEL_ARGUMENTS: &str =
    "console=ttyS0 reboot=t panic=-1 no_timer_check root=/dev/vda rootfstype=erofs ro";

/// A running guest and its file server.
pub struct Guest {
    qemu: Child,
    virtiofsd: Child,
    input: ChildStdin,
    output: Lines<BufReader<ChildStdout>>,
    /// The lines that were not answers.
    console: String,
    folder: TempDir,
}

impl Guest {
    /// Shares `source` and runs `script`. That passes through the kernel's command line, where a `.`, a `=` or
    /// a `"` would change its meaning.
    pub fn boot(
        programs: &QemuPrograms,
        boot_spec: &BootSpec,
        source: &Path,
        script: &str,
        parent: &Path,
    ) -> Result<Self, Error> {
        let folder = TempDir::new_in(parent).io_context("create a folder in", parent)?;
        let path = |name| folder.path().join(name);
        let size = boot_spec.size;
        let kernel = fs::read(&boot_spec.kernel.path).io_context("read", &boot_spec.kernel.path)?;
        let kernel =
            pvh::with_entry(kernel, size.memory).ok_or(io::Error::other("it is not a 64-bit ELF file"));
        fs::write(path(KERNEL), kernel.io_context("load", &boot_spec.kernel.path)?)
            .io_context("write", path(KERNEL))?;
        symlink(&boot_spec.image.path, path(IMAGE)).io_context("create", path(IMAGE))?;
        let stderr = File::create(path(STDERR)).io_context("create", path(STDERR))?;
        // QEMU's files have short names in this folder, so that none has to be quoted in an option.
        let command = |program: &Path| {
            let mut command = Command::new(program);
            command.current_dir(folder.path()).kill_on_drop(true).stderr(stderr.try_clone()?);
            io::Result::Ok(command)
        };

        let listener = listen(folder.path()).io_context("listen on", path(SOCKET))?;
        let virtiofsd = command(&programs.virtiofsd).and_then(|mut command| {
            command.args(SERVER_OPTIONS.split(' ')).args(["-o", &source_option(source)?]);
            command.stdin(listener).stdout(Stdio::null()).spawn()
        });
        let virtiofsd = virtiofsd.io_context("run", &programs.virtiofsd)?;

        let cpus = size.cpus;
        let memory = size.memory >> 20;
        let resources = format!(
            "-smp {cpus} -m {memory}M -object memory-backend-memfd,id=memory,size={memory}M,share=on \
             -kernel {KERNEL} -chardev socket,id=server,path={SOCKET} \
             -drive if=none,id=image,format=raw,readonly=on,file.locking=off,file={IMAGE}"
        );
        let arguments = format!(
            "{KERNEL_ARGUMENTS} {} PATH=/usr/local/bin:/usr/bin:/bin init=/bin/sh \
             -c \"mount -t proc proc /proc && mount -t virtiofs share {TARGET} && {script}\"",
            boot_spec.all_arguments(),
        );
        let qemu = command(&programs.qemu).and_then(|mut command| {
            command.args(resources.split(' ')).args(OPTIONS.split(' ')).args(["-append", &arguments]);
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()
        });
        let mut qemu = qemu.io_context("run", &programs.qemu)?;
        let (input, output) = qemu.stdin.take().zip(qemu.stdout.take()).expect("they are piped");
        Ok(Self {
            qemu,
            virtiofsd,
            input,
            output: BufReader::new(output).lines(),
            console: String::new(),
            folder,
        })
    }

    /// Types a line. It is lost unless the guest has already spoken.
    pub async fn send(&mut self, line: &str) -> Result<(), Error> {
        self.input.write_all(line.as_bytes()).await.map_err(|cause| self.explain(&cause))
    }

    /// Waits for a line that `parse` accepts, since the kernel and the terminal's echo use the port too.
    pub async fn receive<T>(&mut self, parse: impl Fn(&str) -> Option<T>) -> Result<T, Error> {
        let answer = async {
            loop {
                let line = self.output.next_line().await?.ok_or(io::Error::other("it has ended"))?;
                match parse(&line) {
                    Some(answer) => return Ok(answer),
                    None => self.console.extend([&thawbox_sandbox::printable(&line), "\n"]),
                }
            }
        };
        let answer = timeout(TIMEOUT, answer).await.unwrap_or_else(|late| Err(io::Error::from(late)));
        answer.map_err(|cause| self.explain(&cause))
    }

    /// Kills both programs, and waits until they are gone.
    pub async fn end(mut self) -> Result<(), Error> {
        self.qemu.kill().await.map_err(Error::system("end QEMU"))?;
        self.virtiofsd.kill().await.map_err(Error::system("end virtiofsd"))
    }

    /// Adds what the programs and the guest have said to an error.
    fn explain(&self, cause: &io::Error) -> Error {
        let said = fs::read_to_string(self.folder.path().join(STDERR)).unwrap_or_default();
        Error::Qemu(format!("{cause}\n{said}{}", self.console).trim().to_owned())
    }
}

/// The path must be absolute: virtiofsd moves to `/` before it opens it.
fn source_option(source: &Path) -> io::Result<String> {
    let source = source.canonicalize()?;
    let source = source.to_str().ok_or(io::Error::other("the shared folder's path is not UTF-8"))?;
    Ok(format!("source={}", source.replace('\\', r"\\").replace(',', r"\,")))
}

/// Listens before either program starts, by a path that is short enough for a socket.
fn listen(folder: &Path) -> io::Result<OwnedFd> {
    let handle = File::open(folder)?;
    let path = PathBuf::from(format!("/proc/self/fd/{}/{SOCKET}", handle.as_raw_fd()));
    UnixListener::bind(path).map(OwnedFd::from)
}
