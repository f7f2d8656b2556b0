//! Sizes, times and percentages as people write them.

use std::fmt::{self, Display};
use std::marker::PhantomData;
use std::str::FromStr;
use std::time::Duration;

use serde::de::{self, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::Error;

const DAY_SECONDS: u64 = 24 * 3600;
/// Longer times would overflow a clock.
const MAX_TIME: Duration = Duration::from_secs(100 * 365 * DAY_SECONDS);

/// A number of bytes, such as `512m`, `2GB` or `1.5 GiB`. Every unit is a power of 1024.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub u64);

/// A length of time, such as `500ms`, `90s` or `1h 30m`. A bare number is seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Time(pub Duration);

/// A part of a whole, such as `80%`. A bare number is per cent too.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Percent(pub f64);

/// A value, or `none` to do without.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OrNone<T>(pub Option<T>);

impl FromStr for Percent {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let number = text.trim().trim_end_matches('%').trim_end().parse().ok();
        // Whoever writes 0.8 means 80%.
        let is_clear = |number: &f64| text.contains('%') || *number >= 1.0;
        let percent = number.filter(|number| (0.0..=100.0).contains(number)).filter(is_clear);
        percent.map(Self).ok_or_else(|| Error::Invalid(format!("{text:?} is not a percentage such as 80%")))
    }
}

impl Display for Percent {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}%", self.0)
    }
}

impl<T: FromStr<Err = Error>> FromStr for OrNone<T> {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let is_none = ["none", "off", "false"].iter().any(|word| text.trim().eq_ignore_ascii_case(word));
        Ok(Self(if is_none { None } else { Some(text.parse()?) }))
    }
}

impl<T: Display> Display for OrNone<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match &self.0 {
            Some(value) => value.fmt(formatter),
            None => formatter.write_str("none"),
        }
    }
}

impl FromStr for Size {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let size = parse_size::Config::new().with_binary().parse_size(text.trim());
        size.map(Self).map_err(|_| Error::Invalid(format!("{text:?} is not a size such as 512MiB or 2g")))
    }
}

impl Display for Size {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let units = ["B", "KiB", "MiB", "GiB", "TiB"];
        let unit = if self.0 == 0 { 0 } else { (self.0.trailing_zeros() as usize / 10).min(units.len() - 1) };
        write!(formatter, "{}{}", self.0 >> (10 * unit), units[unit])
    }
}

impl FromStr for Time {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let time = match text.trim().parse() {
            Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
            // To humantime a capital M is a month, which nobody means here.
            Err(_) => humantime::parse_duration(&text.trim().to_lowercase()).ok(),
        };
        let invalid =
            || Error::Invalid(format!("{text:?} is not a time such as 30s or 10m, of up to 100 years"));
        time.filter(|time| *time <= MAX_TIME).map(Self).ok_or_else(invalid)
    }
}

impl Display for Time {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        // By itself, humantime would write 365d as "11months 30days 3h 50m 24s".
        let days = self.0.as_secs() / DAY_SECONDS;
        let rest = self.0 - Duration::from_secs(days * DAY_SECONDS);
        match (days, rest.is_zero()) {
            (0, _) => humantime::format_duration(rest).fmt(formatter),
            (_, true) => write!(formatter, "{days}d"),
            _ => write!(formatter, "{days}d {}", humantime::format_duration(rest)),
        }
    }
}

/// Parses a string, or a number as it would be written.
struct Text<T>(PhantomData<T>);

impl<T: FromStr<Err = Error>> Visitor<'_> for Text<T> {
    type Value = T;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a number and a unit")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<T, E> {
        self.visit_str(&value.to_string())
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }
}

macro_rules! stored_as_text {
    ($($unit:ty),*) => {$(
        impl Serialize for $unit {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $unit {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_any(Text(PhantomData))
            }
        }
    )*};
}

stored_as_text!(Size, Time, Percent, OrNone<Size>, OrNone<Time>, OrNone<Percent>);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_size_is_binary() {
        for text in ["10GB", "10g", "10 GiB", " 10G ", "10240m", "10737418240"] {
            assert_eq!(text.parse::<Size>().unwrap(), Size(10 << 30), "{text}");
        }
        assert_eq!("1.5g".parse::<Size>().unwrap().to_string(), "1536MiB");
        for text in ["", "g", "-1g", "1,5g", "ten", "99999999999T"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }

    #[test]
    fn times_survive_being_written_and_read() {
        for (text, millis) in
            [("90", 90_000), ("0.5", 500), ("1m 30s", 90_000), ("10M", 600_000), ("1.5h", 5_400_000)]
        {
            let time: Time = text.parse().unwrap();
            assert_eq!(time.0.as_millis(), millis, "{text}");
            assert_eq!(time.to_string().parse::<Time>().unwrap(), time);
        }
        for text in ["0s", "365d", "40d 1h 30m"] {
            assert_eq!(text.parse::<Time>().unwrap().to_string(), text);
        }
        for text in ["", "-1", "inf", "NaN", "1e30", "soon"] {
            assert!(text.parse::<Time>().is_err(), "{text}");
        }
        for text in ["None", "off"] {
            assert_eq!(text.parse::<OrNone<Time>>().unwrap(), OrNone(None));
        }
    }
}
