//! URLs that let whoever has one read or write one file. The client signs them with the sandbox's token.

use axum::http::{Method, Uri};
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use sha2::{Digest, Sha256};

use super::FILES;
use crate::error::ApiError;
use crate::http::body::Query;
use crate::http::is_same_secret;
use crate::time;

/// Linux's own limit. Each candidate costs a hash of it.
const MAX_SIGNED: usize = 4096;

/// The one of the `candidates` whose token has signed the request.
pub fn signer<T>(
    method: &Method,
    uri: &Uri,
    candidates: impl FnOnce() -> Vec<T>,
    token_of: impl Fn(&T) -> String,
) -> Result<T, ApiError> {
    let mut query = Query::of(uri.query());
    let Some(signature) = query.take("signature").filter(|_| uri.path() == FILES) else {
        return Err(ApiError::unauthorized("send the sandbox's token in the header X-Access-Token"));
    };
    let operation = if method == Method::GET || method == Method::HEAD { "read" } else { "write" };
    let [path, user] = ["path", "username"].map(|key| query.take(key).unwrap_or_default());
    let expiry = query.number("signature_expiration")?;
    let subject = format!("{path}:{operation}:{user}:");
    let ending = expiry.map(|end| format!(":{end}")).unwrap_or_default();
    let has_signed = |sandbox: &T| {
        let digest = Sha256::digest(format!("{subject}{}{ending}", token_of(sandbox)));
        // Not every client escapes the plus signs.
        is_same_secret(
            signature.replace(' ', "+").as_bytes(),
            format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(digest)).as_bytes(),
        )
    };
    // A colon in the name would let a signature for one path and operation pass for another.
    let is_plain = subject.len() + signature.len() <= MAX_SIGNED && !user.contains(':');
    match is_plain.then(|| candidates().into_iter().find(has_signed)).flatten() {
        None => Err(ApiError::unauthorized("invalid signature")),
        Some(_) if expiry.is_some_and(|end| end < time::now() / 1000) => {
            Err(ApiError::unauthorized("signature is already expired"))
        }
        Some(sandbox) => Ok(sandbox),
    }
}
