//! The one secret of a cluster, or of a single server. Every other key, token and hidden name is derived from it.

use base64::prelude::{BASE64_STANDARD, Engine};
use thawbox_api::id::random_hex;

use crate::Error;
use crate::cipher::Cipher;

const MIN_LENGTH: usize = 32;
const SALT_BYTES: usize = 16;

/// The secret, for the cluster with one name.
#[derive(Clone)]
pub struct MasterKey {
    secret: [u8; 32],
    cluster: String,
}

impl MasterKey {
    /// From the operator's `text`, around which white space does not count.
    pub fn new(text: &str, cluster: &str) -> Result<Self, String> {
        if text.trim().len() < MIN_LENGTH {
            return Err(format!(
                "it needs at least {MIN_LENGTH} characters, such as those of `openssl rand -hex 32`"
            ));
        }
        Ok(Self {
            secret: blake3::derive_key("thawbox cluster key 1", text.trim().as_bytes()),
            cluster: cluster.into(),
        })
    }

    /// A key that tells nothing of those for other `purposes`.
    pub fn derive(&self, purposes: &[&str]) -> [u8; 32] {
        let mut hasher = blake3::Hasher::new_keyed(&self.secret);
        for purpose in purposes {
            hasher.update(&(purpose.len() as u64).to_le_bytes()).update(purpose.as_bytes());
        }
        hasher.finalize().into()
    }

    /// Tells this key from another, and can be shown.
    pub fn id(&self) -> String {
        blake3::Hash::from(self.derive(&["id"])).to_hex()[..8].into()
    }

    /// The name in Kubernetes of the object of this `kind` for these `parts`, which it does not give away.
    pub fn object_name(&self, kind: &str, parts: &[&str]) -> String {
        let hash = blake3::Hash::from(self.derive(&[&["name", &self.cluster, kind], parts].concat()));
        format!("{kind}-{}", &hash.to_hex()[..32])
    }

    /// Encrypts a short text about `subject`, for a field of an object.
    pub fn seal(&self, subject: &str, content: &[u8]) -> Result<String, Error> {
        let salt = random_hex(SALT_BYTES)?;
        let sealed = Cipher::new(self.derive(&["field", subject, &salt])).encrypt(content);
        Ok(salt + &BASE64_STANDARD.encode(sealed))
    }

    /// The reverse, unless the text has been changed or is about another subject.
    pub fn open(&self, subject: &str, text: &str) -> Option<Vec<u8>> {
        let (salt, sealed) = text.split_at_checked(2 * SALT_BYTES)?;
        Cipher::new(self.derive(&["field", subject, salt]))
            .decrypt_whole(BASE64_STANDARD.decode(sealed).ok()?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "0123456789abcdef0123456789abcdef";

    #[test]
    fn a_field_opens_only_with_its_key_and_its_subject() {
        let key = MasterKey::new(TEXT, "a").unwrap();
        let sealed = key.seal("first", b"note").unwrap();
        assert_ne!(sealed, key.seal("first", b"note").unwrap());
        let as_typed = MasterKey::new(&format!(" {TEXT}\r\n"), "a").unwrap();
        assert_eq!(as_typed.open("first", &sealed).unwrap(), b"note");
        assert_eq!(key.open("second", &sealed), None);
        assert_eq!(MasterKey::new(&TEXT.repeat(2), "a").unwrap().open("first", &sealed), None);
        assert!(MasterKey::new(&TEXT[1..], "a").is_err());
    }

    #[test]
    fn the_fixtures_of_derived_values_stay_the_same() {
        let key = MasterKey::new(TEXT, "a").unwrap();
        assert_eq!(
            [key.id(), key.object_name("session", &["red", "chat"])],
            ["b672900d", "session-1b1122223d085400edb49487b5d84b45"]
        );
        assert_eq!(
            key.open("first", "00112233445566778899aabbccddeeffamzBKqiGfs7CMH6rsO2OFPBu1/g=").unwrap(),
            b"note"
        );
    }
}
