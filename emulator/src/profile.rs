//! Which machine is emulated. Tests choose others, to stand in for the hosts that users have.

use std::env;

use crate::Error;

/// Holds settings such as `linux=6.1 cpus=2`, with spaces between them.
pub const PROFILE_VARIABLE: &str = "THAWBOX_EMULATED_HOST";
const MAX_CPUS: u8 = 8;

#[derive(Debug, PartialEq)]
pub(crate) struct Profile {
    /// The series of Debian's kernel.
    pub linux: String,
    pub cpus: u8,
    /// One of QEMU's models, with any features after it.
    pub cpu: String,
    /// Whether monitors start with the caller's ids, and not as root.
    pub starts_as_caller: bool,
}

impl Profile {
    pub fn from_env() -> Result<Self, Error> {
        Self::parse(&env::var_os(PROFILE_VARIABLE).unwrap_or_default().to_string_lossy())
    }

    fn parse(text: &str) -> Result<Self, Error> {
        let mut profile = Self { linux: "6.12".into(), cpus: 1, cpu: "max".into(), starts_as_caller: false };
        for setting in text.split_whitespace() {
            let invalid = || Error::BadProfile(setting.into());
            match setting.split_once('=').ok_or_else(invalid)? {
                ("linux", series @ ("6.1" | "6.12")) => profile.linux = series.into(),
                ("cpus", count) => {
                    profile.cpus = count
                        .parse()
                        .ok()
                        .filter(|count| (1..=MAX_CPUS).contains(count))
                        .ok_or_else(invalid)?;
                }
                ("cpu", model) if !model.is_empty() => profile.cpu = model.into(),
                ("user", user @ ("root" | "caller")) => profile.starts_as_caller = user == "caller",
                _ => return Err(invalid()),
            }
        }
        Ok(profile)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_setting_is_read_and_a_wrong_one_is_named() {
        let expected =
            Profile { linux: "6.1".into(), cpus: 2, cpu: "EPYC,avx2=off".into(), starts_as_caller: true };
        assert_eq!(Profile::parse(" linux=6.1  cpus=2 cpu=EPYC,avx2=off\tuser=caller").unwrap(), expected);
        for setting in ["linux=5", "cpus=0", "cpus", "cpu=", "memory=1"] {
            assert!(Profile::parse(setting).unwrap_err().to_string().contains(&format!("{setting:?}")));
        }
    }
}
