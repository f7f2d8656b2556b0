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
    /// The session policy. `partition` is the second field of an ARN.
    pub(crate) fn policy(&self, partition: &str) -> String {
        let bucket = format!("arn:{partition}:s3:::{}", self.bucket);
        let keys = format!("{}*", self.prefix);
        let actions = ["s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"];
        let actions = if self.writable { &actions[..] } else { &actions[..1] };
        let statements = json!([
            { "Effect": "Allow", "Action": actions, "Resource": [format!("{bucket}/{keys}")] },
            {
                "Effect": "Allow",
                "Action": ["s3:ListBucket"],
                "Resource": [bucket],
                "Condition": { "StringLike": { "s3:prefix": [keys] } },
            },
            { "Effect": "Deny", "Action": actions, "Resource": [format!("{bucket}/*{SNAPSHOT_FOLDER}/*")] },
        ]);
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
