//! Lists of kernel options, in the syntax of `.config`.

use std::fmt;

use crate::Error;

const FRAGMENTS: [&str; 6] = [
    include_str!("../fragments/machine.config"),
    include_str!("../fragments/programs.config"),
    include_str!("../fragments/network.config"),
    include_str!("../fragments/containers.config"),
    include_str!("../fragments/speed.config"),
    include_str!("../fragments/hardening.config"),
];
const OFF: &str = "n";

/// Names and values in the order given, because of several alternatives Kconfig takes the last.
#[derive(Default)]
pub(crate) struct Config(Vec<(String, String)>);

/// The lines of thawbox's own fragments that set an option.
pub(crate) fn own_lines() -> impl Iterator<Item = &'static str> {
    let lines = FRAGMENTS.iter().flat_map(|fragment| fragment.lines());
    lines.filter(|line| line.starts_with("CONFIG_") || line.starts_with("# CONFIG_"))
}

impl Config {
    /// Thawbox's own options, overridden by `extra`.
    pub fn own_with(extra: &Self) -> Result<Self, Error> {
        Self::parse(&format!("{}\n{extra}", FRAGMENTS.join("\n")))
    }

    pub fn parse(text: &str) -> Result<Self, Error> {
        let mut config = Self::default();
        for (index, line) in text.trim_start_matches('\u{feff}').lines().map(str::trim).enumerate() {
            if let Some((name, value)) = setting(line) {
                config.0.retain(|(earlier, _)| earlier != name);
                config.0.push((name.to_owned(), value.to_owned()));
            } else if !line.is_empty() && !line.starts_with('#') {
                return Err(Error::BadLine { number: index + 1, text: line.chars().take(200).collect() });
            }
        }
        Ok(config)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(name, _)| name.as_str())
    }

    /// Checks that each of these options has its value in `result`, where one that is absent is off.
    pub fn check_applied_in(&self, result: &Self) -> Result<(), Error> {
        let overruled = self.0.iter().filter_map(|(name, wanted)| {
            let actual = result.0.iter().find(|(other, _)| other == name).map_or(OFF, |(_, value)| value);
            (actual != wanted).then(|| format!("{name}={wanted} became {actual}"))
        });
        let overruled: Vec<_> = overruled.collect();
        if overruled.is_empty() { Ok(()) } else { Err(Error::Overruled(overruled)) }
    }
}

impl fmt::Display for Config {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.iter().try_for_each(|(name, value)| match value.as_str() {
            OFF => writeln!(formatter, "# {name} is not set"),
            _ => writeln!(formatter, "{name}={value}"),
        })
    }
}

fn setting(line: &str) -> Option<(&str, &str)> {
    let (name, value) = match line.strip_prefix('#') {
        Some(comment) => (comment.trim_start().strip_suffix(" is not set")?, OFF),
        None => line.split_once('=')?,
    };
    (is_word(name.strip_prefix("CONFIG_")?) && is_value(value)).then_some((name, value))
}

fn is_word(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

fn is_value(text: &str) -> bool {
    match text.strip_prefix('"') {
        Some(rest) => rest.ends_with('"'),
        None => is_word(text.strip_prefix('-').unwrap_or(text)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Config {
        Config::parse(text).unwrap()
    }

    #[test]
    fn our_fragments_set_each_option_once_and_the_cache_key_sees_them_all() {
        let lines: String = own_lines().flat_map(|line| [line, "\n"]).collect();
        assert_eq!(Config::own_with(&Config::default()).unwrap().to_string(), lines);
    }

    #[test]
    fn a_users_options_come_last_and_replace_ours() {
        let text = Config::own_with(&parse("CONFIG_SMP=n\nCONFIG_HZ_1000=y")).unwrap().to_string();
        assert!(text.ends_with("# CONFIG_SMP is not set\nCONFIG_HZ_1000=y\n"), "{text}");
        assert!(!text.contains("CONFIG_SMP=y"));
    }

    #[test]
    fn a_fragment_from_windows_is_read() {
        let text = "\u{feff}CONFIG_A=-1\r\n\r\n# why\r\n  # CONFIG_B is not set \r\nCONFIG_C=\"a=b #c\"";
        assert_eq!(parse(text).to_string(), "CONFIG_A=-1\n# CONFIG_B is not set\nCONFIG_C=\"a=b #c\"\n");
    }

    #[test]
    fn a_bad_line_is_named() {
        for line in
            ["SMP=y", "CONFIG_SMP", "CONFIG_SMP=", "CONFIG_SMP = y", "CONFIG_A=y # why", "CONFIG_A=\"a"]
        {
            let error = Config::parse(&format!("# first\n{line}\n")).err();
            assert!(matches!(error, Some(Error::BadLine { number: 2, text }) if text == line), "{line}");
        }
    }

    #[test]
    fn every_overruled_option_is_named() {
        let wanted = parse("CONFIG_KEPT=y\nCONFIG_HIDDEN=n\nCONFIG_LOST=y\nCONFIG_FORCED=n\nCONFIG_SIZE=9");
        let result = parse("CONFIG_KEPT=y\nCONFIG_FORCED=y\nCONFIG_SIZE=8\nCONFIG_OTHER=y");
        let Err(Error::Overruled(list)) = wanted.check_applied_in(&result) else { panic!("accepted") };
        assert_eq!(list, ["CONFIG_LOST=y became n", "CONFIG_FORCED=n became y", "CONFIG_SIZE=9 became 8"]);
    }
}
