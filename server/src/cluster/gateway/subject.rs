//! What a request is for, which decides the server that answers it.

use axum::extract::Request;
use axum::http::Method;
use axum::http::request::Parts;
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use thawbox_api::config::Size;
use thawbox_api::id::is_id;
use thawbox_cluster::objects::TemplateKind;
use thawbox_cluster::placement::Needs;

use crate::cluster::catalog::Catalog;
use crate::cluster::claims::ClaimKey;
use crate::http::replay;
use crate::http::target::target;
use crate::sandboxes::record::Key;
use crate::state::Server;
use crate::tenants::{SandboxRequest, Source, canonical};
use crate::{api, envd};

pub enum Subject {
    /// Any server can answer it, if only with a refusal.
    Anything,
    /// A sandbox's commands, files or ports.
    Guest(String),
    /// The same, by a signed URL that names no sandbox.
    SignedUrl,
    /// The sandbox with this id, which must be this tenant's.
    Sandbox {
        id: String,
        tenant: String,
    },
    /// A new sandbox of this tenant's.
    New(String),
    Claimed(ClaimKey),
    /// The latest measurements of several sandboxes.
    Measurements,
    /// The pools of all servers.
    Pools,
}

impl Subject {
    pub fn of(server: &Server, request: &Request) -> Self {
        let path = request.uri().path();
        match target(request) {
            Ok(Some((id, _))) if is_id(&id) => return Self::Guest(id),
            Ok(None) if path == envd::FILES => return Self::SignedUrl,
            Ok(None) => {}
            _ => return Self::Anything,
        }
        let decode = |part| percent_decode_str(part).decode_utf8_lossy();
        let parts = Vec::from_iter(path.split('/').skip(1).map(decode));
        let parts = Vec::from_iter(parts.iter().map(|part| &**part));
        let claimed = |tenant, key| Self::Claimed(ClaimKey { tenant, key });
        if let ["uploads", token] = parts[..] {
            return server
                .builds
                .uploads
                .check(token)
                .map_or(Self::Anything, |(tenant, _)| claimed(tenant, None));
        }
        let Some(tenant) = api::key_in(request.headers()).and_then(|key| server.tenants.of_key(key)) else {
            return Self::Anything;
        };
        match parts.strip_prefix(&["v2"]).or(parts.strip_prefix(&["v3"])).unwrap_or(&parts) {
            ["sandboxes"] if request.method() == Method::POST => match replay::key_in(request.headers()) {
                Ok(Some(key)) => claimed(tenant, Some(Key::Idempotency(key.into()))),
                _ => Self::New(tenant),
            },
            ["sandboxes", "metrics"] => Self::Measurements,
            ["sandboxes", id, ..] if is_id(id) => Self::Sandbox { id: (*id).into(), tenant },
            ["v1", "pools"] => Self::Pools,
            ["v1", "sessions", key] => claimed(tenant, Some(Key::Session((*key).into()))),
            ["templates", ..] => claimed(tenant, None),
            _ => Self::Anything,
        }
    }

    /// Whether the request for it with this `head` does no harm if it is carried out twice.
    pub fn is_safe_to_repeat(&self, Parts { method, uri, .. }: &Parts) -> bool {
        let action = uri.path().rsplit('/').next().unwrap_or_default();
        match self {
            Self::Claimed(ClaimKey { key: Some(_), .. }) => true,
            Self::Sandbox { .. } => {
                method.is_idempotent()
                    || ["connect", "pause", "refreshes", "resume", "timeout"].contains(&action)
            }
            _ => method.is_safe(),
        }
    }

    /// The tenant whose key the request has shown.
    pub fn tenant(&self) -> Option<&str> {
        match self {
            Self::Sandbox { tenant, .. } | Self::New(tenant) | Self::Claimed(ClaimKey { tenant, .. }) => {
                Some(tenant)
            }
            _ => None,
        }
    }
}

/// What placement reads of the body of a create, or of a session.
#[derive(Default, Deserialize)]
struct Wanted {
    #[serde(alias = "templateID")]
    template: Option<String>,
    #[serde(rename = "memoryMB")]
    mebibytes: Option<u32>,
    /// That of a session.
    memory: Option<Size>,
}

/// What the new sandbox needs that `body` asks for. The server that gets a wrong one says what is wrong with it.
pub fn needs_of_new(server: &Server, catalog: &Catalog, tenant: &str, body: &[u8]) -> Needs {
    let Wanted { template, mebibytes, memory } = serde_json::from_slice(body).unwrap_or_default();
    let template = template.as_deref().unwrap_or("base");
    let source = server.tenants.templates(tenant).find(template).unwrap_or_default();
    let object = match &source {
        Source::Configured => None,
        Source::Image(name) => catalog.object(TemplateKind::Image, name),
        Source::Snapshot(name) => catalog.object(TemplateKind::Snapshot, name),
    };
    let request = SandboxRequest {
        source,
        memory: mebibytes.map(|count| u64::from(count) << 20).or(memory.map(|size| size.0)),
        ..Default::default()
    };
    let spec = object.as_ref().map(|object| &object.spec);
    Needs {
        memory: server.tenants.grant(tenant, &request).map_or(0, |(_, (_, memory, _))| memory),
        format: spec.map_or(0, |spec| spec.format),
        cpu: spec.filter(|spec| spec.kind == TemplateKind::Snapshot).map(|spec| spec.cpu.clone()),
        unfit_cpus: Vec::new(),
        template: Some(canonical(template).into()),
        objects: spec.map(|spec| spec.objects.clone()).unwrap_or_default(),
    }
}
