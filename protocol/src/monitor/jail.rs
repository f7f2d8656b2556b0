//! How a monitor is to confine itself, and how far it could.

use std::fmt;

use serde::{Deserialize, Serialize};

/// How a monitor confines itself.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Confinement {
    /// How firmly.
    pub jail: Jail,
    /// Its limits, and what it does not share with other monitors.
    pub isolation: Isolation,
}

/// How firmly a monitor is confined.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Jail {
    /// Not at all.
    Off,
    /// By every [`JailFeature`] that the host has.
    #[default]
    On,
    /// By every [`JailFeature`] that it needs. If the host lacks one, no guest runs.
    Strict,
}

/// What keeps one sandbox from the others, beside the [`Jail`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Isolation {
    /// The most processor time, in thousandths of one CPU.
    pub millicpus: Option<u32>,
    /// The most bytes of the host's memory.
    pub memory: Option<u64>,
    /// The most threads.
    pub tasks: Option<u32>,
    /// Whether the guest gets copies of the pages that it could share with others.
    pub private_pages: bool,
    /// The volumes of a single file whose folder must stay closed, even if that loses a replaced file.
    pub pinned: Vec<String>,
    /// Whose file permissions a monitor that starts as root keeps. The default is the owner of its volumes.
    pub account: Option<Account>,
}

/// Somebody whom file permissions apply to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Account {
    /// The user's id.
    pub uid: u32,
    /// The group's.
    pub gid: u32,
    /// Those of the other groups.
    pub groups: Vec<u32>,
}

/// One of the mechanisms that make up the jail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum JailFeature {
    /// Each thread has a list of system calls.
    Seccomp,
    /// No path opens but the volumes.
    Landlock,
    /// No root, and no capabilities.
    Identity,
    /// A monitor with volumes sees no other files.
    Mounts,
    /// The limits of an [`Isolation`].
    Cgroup,
}

/// The features that are not in force, each with the cause.
pub type Missing = Vec<(JailFeature, String)>;

impl JailFeature {
    /// All of them.
    pub const ALL: [Self; 5] = [Self::Seccomp, Self::Landlock, Self::Identity, Self::Mounts, Self::Cgroup];

    /// What people call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Seccomp => "seccomp",
            Self::Landlock => "landlock",
            Self::Identity => "identity",
            Self::Mounts => "mounts",
            Self::Cgroup => "cgroup",
        }
    }
}

impl fmt::Display for JailFeature {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.name())
    }
}
