//! The cluster's custom resources. None holds a token or a secret in the clear, and a later release can add fields.

use std::fmt::Debug;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The version of all that a server stores for others. A server leaves alone what has a later one.
pub const FORMAT: u32 = 1;

/// The `spec` of one kind of object.
pub trait Spec: Clone + Debug + PartialEq + Serialize + DeserializeOwned + Send + Sync + 'static {
    /// As in the object.
    const KIND: &str;
    /// As in its URL.
    const PLURAL: &str;
}

/// One run of `thawbox serve`. It is alive for as long as this exists.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServerSpec {
    /// The name of its pod.
    pub pod: String,
    /// The name of that pod's node.
    pub node: String,
    /// Where other servers reach it, as `IP:PORT`.
    pub address: String,
    /// The latest [`FORMAT`] that it reads.
    pub format: u32,
    /// For how long after a renewal its guests may act.
    pub lease_millis: u64,
    /// When it was last renewed, by its own clock. Nobody compares this with theirs.
    pub renewed: u64,
    /// Whether it takes sandboxes. It does not while it warms up or drains.
    pub ready: bool,
    /// The most sandboxes that it runs.
    pub max_sandboxes: usize,
    /// The most bytes of memory that they have together.
    pub max_memory: Option<u64>,
    /// Differs with the CPU that its guests see.
    pub cpu: String,
    /// Differs with that and with its monitor. Servers with the same one can share base snapshots.
    pub monitor: String,
    /// The templates of which it has a guest waiting.
    pub warm: Vec<String>,
    /// How the names begin of the objects in S3 that it has lately used.
    pub cached: Vec<String>,
}

/// A sandbox, under its id.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SandboxSpec {
    /// Whose it is.
    pub tenant: String,
    /// As its client named it.
    pub template: String,
    /// It changes before a guest runs, and after a pause is in S3.
    pub state: State,
    /// The only server that may run it or change this object, while that one is alive.
    pub server: Option<String>,
    /// That server's node.
    pub node: Option<String>,
    /// How many owners it has had.
    pub epoch: u32,
    /// The [`FORMAT`] of what it has in S3.
    pub format: u32,
    /// The [`ServerSpec::cpu`] of a server that can run it.
    pub cpu: String,
    /// Those that have been found unable to run its pause.
    pub unfit_cpus: Vec<String>,
    /// Its bytes of memory.
    pub memory: u64,
    /// When it last started or resumed, in milliseconds since the Unix epoch.
    pub started: u64,
    /// When it is removed, if it is paused and stays so.
    pub expires: Option<u64>,
    /// Whether it will be paused when its time runs out.
    pub pauses_on_expiry: bool,
    /// With the cluster's key, this gives its tokens.
    pub salt: String,
    /// The name of the claim of its session or its idempotency key.
    pub claim: Option<String>,
    /// Its line of a listing, encrypted.
    pub summary: String,
    /// The object in S3 with its metadata, if that is too long for the summary.
    pub metadata: Option<String>,
    /// The object in S3 with its pause, or with what it goes back to if its server is lost.
    pub bundle: Option<String>,
    /// The layers and images in S3 that this needs.
    pub objects: Vec<String>,
}

/// What a sandbox is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// It runs, or has run since its bundle was stored.
    #[default]
    Running,
    /// A drain has paused it, and any server with room is to resume it.
    Moving,
    /// Its bundle has all of it. Any state of a later release counts as this.
    #[serde(other)]
    Paused,
}

/// Something that only one can have. Its name says what, so creating it is the test.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClaimSpec {
    /// What it is for.
    pub purpose: Purpose,
    /// Whose it is.
    pub tenant: String,
    /// The server that holds it.
    pub server: Option<String>,
    /// The sandbox that it is held for.
    pub sandbox: Option<String>,
    /// For a session whose sandbox has ended: when, as RFC 3339 writes it.
    pub lost_at: Option<String>,
    /// And why.
    pub lost_because: Option<String>,
    /// For the store: the name of the cluster's folder in it.
    pub folder: Option<String>,
    /// When it was last written, in milliseconds since the Unix epoch.
    pub updated: u64,
}

/// What a claim is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Purpose {
    /// One of the places under a tenant's ceiling on running sandboxes.
    Seat,
    /// A session's key.
    Session,
    /// The `Idempotency-Key` of a create.
    Idempotency,
    /// A tenant's builds, which all run on one server.
    Builds,
    /// The cluster's folder in S3. Like any purpose of a later release, it is never removed.
    #[default]
    #[serde(other)]
    Store,
}

/// Something that sandboxes start from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct TemplateSpec {
    /// What it is.
    #[serde(rename = "type")]
    pub kind: TemplateKind,
    /// Its name in a home folder, or the key of a base snapshot.
    pub name: String,
    /// The [`FORMAT`] of what it has in S3.
    pub format: u32,
    /// The [`ServerSpec::cpu`] of the server that stored it.
    pub cpu: String,
    /// That server's [`ServerSpec::monitor`].
    pub monitor: String,
    /// The object in S3 with its record.
    pub record: String,
    /// The layers and images in S3 that this needs.
    pub objects: Vec<String>,
}

/// What a template is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TemplateKind {
    /// A saved snapshot, or the result of a build.
    Snapshot,
    /// An imported image.
    Image,
    /// A base snapshot of the built-in image.
    Base,
    /// Something of a later release.
    #[default]
    #[serde(other)]
    Unknown,
}

/// Something that a tenant keeps apart from any sandbox. A single server stores the same in a file.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RecordSpec {
    /// What it is: `secret` or `volume`.
    #[serde(rename = "type")]
    pub kind: String,
    /// Whose it is.
    pub tenant: String,
    /// JSON. That of a secret is encrypted.
    pub content: String,
}

macro_rules! kinds {
    ($($spec:ty => $kind:literal, $plural:literal;)*) => {$(
        impl Spec for $spec {
            const KIND: &str = $kind;
            const PLURAL: &str = $plural;
        }
    )*};
}

kinds! {
    ServerSpec => "Server", "servers";
    SandboxSpec => "Sandbox", "sandboxes";
    ClaimSpec => "Claim", "claims";
    TemplateSpec => "Template", "templates";
    RecordSpec => "Record", "records";
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn read_and_write_again<T: Spec>(stored: &Value) -> T {
        let spec: T = serde_json::from_value(stored[T::KIND].clone()).unwrap();
        assert_eq!(json!(spec), stored[T::KIND]);
        spec
    }

    #[test]
    fn the_fixtures_are_read_and_written_again() {
        let stored = include_str!("../fixtures/objects-1.json").parse().unwrap();
        assert_eq!(read_and_write_again::<ServerSpec>(&stored).lease_millis, 30_000);
        assert_eq!(read_and_write_again::<SandboxSpec>(&stored).state, State::Moving);
        assert_eq!(read_and_write_again::<ClaimSpec>(&stored).purpose, Purpose::Session);
        assert_eq!(read_and_write_again::<TemplateSpec>(&stored).kind, TemplateKind::Snapshot);
        assert_eq!(read_and_write_again::<RecordSpec>(&stored).kind, "volume");
    }

    #[test]
    fn an_object_of_a_later_release_can_be_read() {
        let later = json!({ "format": 2, "state": "hibernating", "shelf": 7, "objects": ["a"] });
        let spec: SandboxSpec = serde_json::from_value(later).unwrap();
        assert_eq!((spec.format, spec.state, spec.objects), (2, State::Paused, vec!["a".into()]));
    }
}
