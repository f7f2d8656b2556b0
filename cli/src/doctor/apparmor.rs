//! Ubuntu's restriction of user namespaces, and the profile that lifts it for thawbox.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::Context;

const PROFILE: &str = include_str!("../../../packaging/apparmor-profile");
const HINT: &str = ". AppArmor denies it user namespaces. To permit them, run this:
    thawbox doctor --apparmor-profile | sudo tee /etc/apparmor.d/thawbox
    sudo apparmor_parser --replace /etc/apparmor.d/thawbox";

/// The end of a sentence about a user namespace that was refused: the cure if AppArmor is the cause, or else nothing.
pub fn hint() -> &'static str {
    let setting = fs::read_to_string("/proc/sys/kernel/apparmor_restrict_unprivileged_userns");
    if setting.is_ok_and(|value| value.trim() == "1") { HINT } else { "" }
}

/// The profile for the programs in the folder of `monitor`.
pub fn profile(monitor: &Path) -> anyhow::Result<String> {
    let monitor = monitor.canonicalize().with_context(|| format!("cannot find {}", monitor.display()))?;
    Ok(PROFILE.replace("@FOLDER@", &escape(monitor.parent().unwrap_or(&monitor))))
}

/// A profile's path is a pattern.
fn escape(path: &Path) -> String {
    let escape = |&byte: &u8| match byte {
        b'/' | b'-' | b'_' | b'.' | b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z' => char::from(byte).into(),
        _ => format!("\\x{byte:02x}"),
    };
    path.as_os_str().as_bytes().iter().map(escape).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folders_name_is_no_pattern() {
        assert_eq!(
            escape(Path::new("/opt/thawbox-0.1/*\" {é")),
            r"/opt/thawbox-0.1/\x2a\x22\x20\x7b\xc3\xa9"
        );
    }
}
