//! The command line.

mod exec;
mod network;
mod s3;
mod sandbox;

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
pub use exec::{ExecOptions, text_variable};
pub use network::RuleOptions;
use s3::TravelOptions;
pub use sandbox::{SandboxOptions, word};
use thawbox_builder::BuiltIn;

const EXIT_CODES: &str = "Exit status: the command's own; 128+N for signal N; 124 timeout; \
    125 thawbox itself failed; 126 not executable; 127 not found.";

/// Disposable Linux computers that start in milliseconds.
#[derive(Parser)]
#[command(name = "thawbox", version, after_help = EXIT_CODES)]
pub enum Action {
    /// Build the kernel, the default image and a base snapshot ahead of the first run
    Setup {
        /// Kernel options, in the syntax of .config, to add to thawbox's own from now on
        #[arg(long, value_name = "FRAGMENT")]
        kernel_config: Option<PathBuf>,
        /// A tarball of Linux to build from now on, instead of Debian's linux-source-6.12
        #[arg(long, value_name = "TARBALL")]
        kernel_source: Option<PathBuf>,
        /// Go back to thawbox's own kernel, and rebuild it if Debian has a newer source
        #[arg(long, conflicts_with_all = ["kernel_config", "kernel_source"])]
        default_kernel: bool,
        /// Also build this built-in template, in the place of an earlier build of it
        #[arg(long = "template", value_name = "NAME", value_parser = BuiltIn::ALL.map(|template| template.name))]
        templates: Vec<String>,
        #[command(flatten)]
        sandbox: SandboxOptions,
    },
    /// Check that this machine can run sandboxes, and say how to cure what it lacks
    Doctor(crate::doctor::Options),
    /// Build a template from a Dockerfile, for --from
    Build(crate::build::Build),
    /// Start a sandbox, run a command in it, and remove it
    Run {
        #[command(flatten)]
        sandbox: SandboxOptions,
        #[command(flatten)]
        exec: ExecOptions,
        #[command(flatten)]
        command: Argv,
    },
    /// Start a sandbox that stays, and print its id
    Create {
        /// Supervise it in this process: print a line of JSON when it is ready, and exit when it ends
        #[arg(long)]
        foreground: bool,
        /// Set a variable for all its commands; a bare K takes its value from this environment
        #[arg(short, long, value_name = "K=V")]
        env: Vec<OsString>,
        #[command(flatten)]
        sandbox: SandboxOptions,
    },
    /// Run a command in a sandbox, or with -it and no command, a shell
    Exec {
        #[command(flatten)]
        exec: ExecOptions,
        /// A sandbox's id or name
        id: String,
        #[command(flatten)]
        command: Argv,
    },
    /// List the commands that are running in a sandbox, or have lately ended
    Ps {
        /// A sandbox's id or name
        id: String,
        #[command(flatten)]
        format: Format,
    },
    /// Show a command's output, and wait for its end
    Attach {
        /// Pass stdin on to the command
        #[arg(short, long)]
        interactive: bool,
        /// A sandbox's id or name
        id: String,
        /// The command's id
        pid: u32,
    },
    /// Send a signal to a command and all its descendants
    Kill {
        /// A name or a number
        #[arg(short, long, default_value = "KILL", value_parser = crate::signals::parse)]
        signal: u8,
        /// A sandbox's id or name
        id: String,
        /// The command's id
        pid: u32,
    },
    /// Copy a file or a folder into or out of a sandbox
    Cp {
        /// Whose permissions apply in the sandbox, and who owns what is copied in [default: user]
        #[arg(short, long)]
        user: Option<String>,
        /// PATH or ID:PATH. FOLDER/. stands for the folder's contents
        #[arg(value_name = "SRC")]
        source: OsString,
        /// PATH or ID:PATH
        #[arg(value_name = "DST")]
        destination: OsString,
    },
    /// Print what a sandbox has changed on a :cow volume, as a patch for `git apply`
    Diff(crate::cow::Diff),
    /// Bring the commits that a sandbox has made on a :cow volume to the host, as a new branch
    Fetch(crate::cow::Fetch),
    /// Print the network rules and ports of a sandbox, after replacing the rules with any that are given
    Policy(crate::policy::PolicyOptions),
    /// Forward ports of the host to a running sandbox, close them, or list them
    Port(crate::port::PortOptions),
    /// Show the CPU, memory, disk, I/O and network that sandboxes use
    Stats(crate::stats::StatsOptions),
    /// Print or verify the record of all that a sandbox did
    Audit(crate::audit::AuditOptions),
    /// List sandboxes
    Ls(crate::sandboxes::ListOptions),
    /// Print all that is known of a sandbox, as JSON
    Inspect {
        /// A sandbox's id or name
        id: String,
    },
    /// Print what a sandbox's commands have printed
    Logs(crate::logs::LogsOptions),
    /// Show what takes room on the disk, and what removing each thing would free
    Df(Format),
    /// Remove what can be built again, and what nothing refers to
    Prune(crate::disk::PruneOptions),
    /// Remove sandboxes, running or paused
    Rm {
        /// Give up the writes to S3 mounts that have not been uploaded
        #[arg(long)]
        discard: bool,
        /// Their ids or names
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
    },
    /// Store a sandbox on disk, and free its memory
    Pause {
        /// Leave out the memory and the processes, so that the resume boots from the disk
        #[arg(long)]
        disk_only: bool,
        /// A sandbox's id or name
        id: String,
    },
    /// Start a paused sandbox where it left off
    Resume {
        /// A sandbox's id or name
        id: String,
    },
    /// Start copies of a running or paused sandbox, and print their ids
    Fork {
        /// A sandbox's id or name
        id: String,
        /// How many
        #[arg(short = 'n', long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=256))]
        count: u16,
        /// Let them write to the volumes and S3 mounts that the original writes to
        #[arg(long)]
        share_writes: bool,
    },
    /// Save, list, remove, publish, push and pull snapshots
    #[command(subcommand)]
    Snapshot(SnapshotAction),
    /// Import, list and remove images
    #[command(subcommand)]
    Image(ImageAction),
    /// Serve E2B's API, sessions and pre-warmed pools over HTTP
    Serve(crate::serve::ServeOptions),
    /// Give an MCP client one sandbox, over stdin and stdout
    #[command(mut_arg("lease", |lease| lease.help("How long the sandbox lives unused [default: none]")))]
    Mcp(SandboxOptions),
    /// Measure starts, saves, transfers and memory, alone or beside Firecracker
    Bench(crate::bench::BenchOptions),
    /// Run a command on an emulated host, which has KVM and sees this machine's files
    Emulate(Emulate),
    /// Print the script with which a shell completes thawbox's commands
    Completions { shell: clap_complete::Shell },
}

impl Action {
    /// What it is doing, if that can take long and it prints little meanwhile.
    pub fn long_work(&self) -> Option<&'static str> {
        Some(match self {
            Self::Setup { .. } => "setting up",
            Self::Build(_) => "building",
            Self::Create { foreground: false, .. } | Self::Resume { .. } | Self::Fork { .. } => "starting",
            Self::Cp { .. } | Self::Fetch(_) => "copying",
            Self::Pause { .. } | Self::Snapshot(SnapshotAction::Save(_)) => "saving",
            Self::Snapshot(SnapshotAction::Push { .. }) => "pushing",
            Self::Snapshot(SnapshotAction::Pull { .. }) => "pulling",
            Self::Image(ImageAction::Import { .. }) => "importing",
            Self::Rm { .. } | Self::Prune(_) => "removing",
            Self::Df(_) => "measuring",
            _ => return None,
        })
    }
}

#[derive(Subcommand)]
pub enum SnapshotAction {
    /// Save a sandbox's memory, processes and disk, for --from. The sandbox carries on
    Save(crate::build::Save),
    /// Let every tenant and S3 user start from a snapshot, and read all that is in it
    Publish {
        /// The snapshot's name
        source: String,
        /// The name that all know it by [default: the same]
        name: Option<String>,
        /// Replace a snapshot that has that name
        #[arg(short, long)]
        force: bool,
    },
    /// List snapshots
    Ls(Format),
    /// Remove snapshots. Their children, and sandboxes that started from them, stay whole
    Rm {
        /// Their names
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
    /// Upload a snapshot to S3, with the parts of its parents and its image that are not there yet
    Push {
        /// The snapshot's name
        name: String,
        /// s3://BUCKET/NAME or s3://BUCKET/FOLDER/NAME. A snapshot that is there is replaced
        url: String,
        #[command(flatten)]
        options: TravelOptions,
    },
    /// Download a snapshot from S3, except for the parts that this host has
    Pull {
        /// Where it was pushed to
        url: String,
        /// The name to save it under
        name: String,
        /// Replace a snapshot that has this name
        #[arg(short, long)]
        force: bool,
        #[command(flatten)]
        options: TravelOptions,
    },
}

#[derive(Subcommand)]
pub enum ImageAction {
    /// Store an image, for --image
    Import {
        /// The name to store it under
        name: String,
        /// A registry reference, an OCI layout, a `docker save` archive, a tar archive or a folder
        source: OsString,
        /// Replace an image that has this name
        #[arg(short, long)]
        force: bool,
    },
    /// List the imported images
    Ls(Format),
    /// Remove images. Snapshots and sandboxes that started from them stay whole
    Rm {
        /// Their names
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
}

#[derive(Args)]
#[command(group = clap::ArgGroup::new("action").required(true).args(["stop", "status", "broker", "argv"]))]
pub struct Emulate {
    /// Stop both emulated hosts, with all their sandboxes and commands
    #[arg(long)]
    pub stop: bool,
    /// Exit with 0 if either emulated host is running, and otherwise with 1
    #[arg(long)]
    pub status: bool,
    /// Run the command on the host of the sandboxes, which has only their files, and without your environment
    #[arg(long, conflicts_with_all = ["stop", "status"])]
    pub confined: bool,
    #[arg(long, hide = true)]
    pub broker: Option<PathBuf>,
    /// The program and its arguments
    #[arg(value_name = "CMD", trailing_var_arg = true)]
    pub argv: Vec<OsString>,
}

#[derive(Args)]
pub struct Argv {
    /// The program and its arguments. No shell is involved [default: the image's ENTRYPOINT and CMD]
    #[arg(value_name = "CMD", trailing_var_arg = true)]
    pub argv: Vec<OsString>,
}

#[derive(Args, Clone, Copy)]
pub struct Format {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn flags_after_the_program_are_the_programs() {
        Action::command().debug_assert();
        for line in ["thawbox exec -i web -- ls -t --help", "thawbox exec web -i ls -t --help"] {
            let Action::Exec { exec, id, command } = Action::parse_from(line.split(' ')) else {
                panic!("{line}")
            };
            assert_eq!((id.as_str(), exec.interactive, exec.tty), ("web", true, false));
            assert_eq!(command.argv, ["ls", "-t", "--help"]);
        }
    }
}
