//! The fields that begin a request, or end it as trailers.
//!
//! Many servers turn a request into HTTP/1. So nothing passes that could then be read as two requests, of which the
//! second might be for another host, or have the first one's secrets in its body.

use std::collections::BTreeMap;

use hyper::Method;
use hyper::header::{CONTENT_LENGTH, HeaderMap, HeaderName, HeaderValue};

use super::frames::{Field, malformed};
use crate::credentials::CONNECTION_HEADERS;
use crate::error::Failure;

const PSEUDO_HEADERS: [&str; 5] = [":authority", ":method", ":path", ":protocol", ":scheme"];

pub struct Head {
    pub pseudo: BTreeMap<&'static str, Vec<u8>>,
    pub headers: HeaderMap,
}

impl Head {
    pub fn parse(fields: Vec<Field>) -> Result<Self, Failure> {
        let mut head = Self { pseudo: BTreeMap::new(), headers: HeaderMap::new() };
        for (name, value) in fields {
            if let Some(name) = PSEUDO_HEADERS.into_iter().find(|known| known.as_bytes() == name) {
                let has_separator = value.iter().any(|byte| byte.is_ascii_control() || *byte == b' ');
                if has_separator || head.pseudo.insert(name, value).is_some() {
                    return Err(malformed(&format!(
                        "{name} is repeated, or has a space or a control character"
                    )));
                }
                continue;
            }
            let name = HeaderName::from_bytes(&name)
                .ok()
                .filter(|name| !CONNECTION_HEADERS.contains(&name.as_str()));
            let field = name.zip(HeaderValue::from_bytes(&value).ok());
            let (name, value) = field.ok_or_else(|| malformed("it has a header that HTTP/2 forbids"))?;
            head.headers.append(name, value);
        }
        Ok(head)
    }

    pub fn get(&self, name: &str) -> Option<&[u8]> {
        self.pseudo.get(name).map(Vec::as_slice)
    }

    pub fn method(&self) -> Result<Method, Failure> {
        Method::from_bytes(self.get(":method").unwrap_or_default()).map_err(|_| malformed("it has no method"))
    }

    /// Without the query.
    pub fn path(&self) -> String {
        let path = self.get(":path").unwrap_or_default().split(|byte| *byte == b'?').next();
        String::from_utf8_lossy(path.unwrap_or_default()).into()
    }

    /// Fails if a host could be hidden in the scheme or in the path.
    pub fn check_target(&self) -> Result<(), Failure> {
        match (self.get(":scheme"), self.get(":path")) {
            (Some(b"http" | b"https"), Some([b'/', ..] | b"*")) => Ok(()),
            _ => Err(malformed("its scheme or its path is not valid")),
        }
    }

    pub fn content_length(&self) -> Result<Option<u64>, Failure> {
        let number =
            |value: &HeaderValue| value.to_str().ok().filter(|text| !text.starts_with('+'))?.parse().ok();
        match Vec::from_iter(self.headers.get_all(CONTENT_LENGTH).iter().map(number))[..] {
            [] => Ok(None),
            [Some(length)] => Ok(Some(length)),
            _ => Err(malformed("its content-length is not one number")),
        }
    }

    pub fn fields(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let pseudo = self.pseudo.iter().map(|(name, value)| (name.as_bytes(), value.as_slice()));
        pseudo.chain(self.headers.iter().map(|(name, value)| (name.as_str().as_bytes(), value.as_bytes())))
    }
}
