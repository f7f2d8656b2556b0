//! What one mount's credentials may do.

use serde_json::json;

/// Snapshots are stored in folders of this name, which no mount's credentials can read or change.
pub const SNAPSHOT_FOLDER: &str = ".thawbox-snapshots";

/// A prefix of a bucket, and the access to it.
#[derive(Clone, Debug)]
pub struct Scope {
    /// The bucket's name.
    pub bucket: String,
    /// Empty, or ending in a slash. It must hold none of `*`, `?` and `$`, which mean something in a policy.
    pub prefix: String,
    /// Whether objects may be stored and removed.
    pub writable: bool,
}

impl Scope {
    /// The session policy. `partition` is the second field of an ARN. Other stores would refuse a policy
    /// `with_kms`.
    pub(crate) fn policy(&self, partition: &str, with_kms: bool) -> String {
        let bucket = format!("arn:{partition}:s3:::{}", self.bucket);
        let keys = format!("{}*", self.prefix);
        // A rename copies the object with its tags.
        let actions = [
            "s3:GetObject",
            "s3:PutObject",
            "s3:DeleteObject",
            "s3:AbortMultipartUpload",
            "s3:GetObjectTagging",
            "s3:PutObjectTagging",
        ];
        let actions = if self.writable { &actions[..] } else { &actions[..1] };
        let mut statements = vec![
            json!({ "Effect": "Allow", "Action": actions, "Resource": [format!("{bucket}/{keys}")] }),
            json!({
                "Effect": "Allow",
                "Action": ["s3:ListBucket"],
                "Resource": [bucket],
                "Condition": { "StringLike": { "s3:prefix": [keys] } },
            }),
            json!({ "Effect": "Deny", "Action": actions, "Resource": [format!("{bucket}/*{SNAPSHOT_FOLDER}/*")] }),
        ];
        // S3 uses an object's key in the caller's name. The role decides which keys those may be.
        let actions = &["kms:Decrypt", "kms:GenerateDataKey"][..1 + usize::from(self.writable)];
        let through_s3 = json!({ "StringLike": { "kms:ViaService": "s3.*" } });
        statements.extend(with_kms.then(
            || json!({ "Effect": "Allow", "Action": actions, "Resource": "*", "Condition": through_s3 }),
        ));
        let policy = json!({ "Version": "2012-10-17", "Statement": statements }).to_string();
        // STS takes no character past U+00FF.
        let escape = |unit: u16| match u8::try_from(unit) {
            Ok(byte @ ..0x80) => char::from(byte).to_string(),
            _ => format!("\\u{unit:04x}"),
        };
        policy.encode_utf16().map(escape).collect()
    }

    /// The value of the session tag `S3Prefix`.
    pub(crate) fn tag(&self) -> &str {
        self.prefix.trim_end_matches('/')
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_session_on_aws_can_use_kms_keys_through_s3_alone_and_fits_the_limit_of_sts() {
        let scope = |writable| Scope { bucket: "b".repeat(63), prefix: "p".repeat(256) + "/", writable };
        let kms = |writable| {
            let policy: serde_json::Value =
                serde_json::from_str(&scope(writable).policy("aws", true)).unwrap();
            assert_eq!(
                policy["Statement"][3]["Condition"],
                json!({ "StringLike": { "kms:ViaService": "s3.*" } })
            );
            policy["Statement"][3]["Action"].clone()
        };
        assert_eq!(
            [kms(false), kms(true)],
            [json!(["kms:Decrypt"]), json!(["kms:Decrypt", "kms:GenerateDataKey"])]
        );
        assert!(scope(true).policy("aws-us-gov", true).len() <= 2048);
        assert!(!scope(true).policy("aws", false).contains("kms"));
    }
}
