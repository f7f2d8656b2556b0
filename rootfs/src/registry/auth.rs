//! Authenticates to a registry, with Basic credentials or a bearer token.

use url::form_urlencoded::Serializer;

use super::challenge::Challenge;
use super::credentials::{self, Credentials};
use super::{Login, RegistryError, Repository};

impl Repository<'_> {
    /// The `Authorization` header for further requests, unless there is nothing to offer.
    pub(super) fn authenticate(&self, challenge: &Challenge) -> Result<Option<String>, RegistryError> {
        let credentials = match self.login {
            Login::Stored => credentials::find(&self.reference.registry, self.progress)?,
            Login::Anonymous => None,
            Login::Password(name, password) => {
                Some(Credentials::Password(format!("{name}:{password}").into()))
            }
        };
        let basic = credentials.as_ref().and_then(Credentials::basic);
        let Challenge::Bearer { realm, service } = challenge else { return Ok(basic) };

        let scope = format!("repository:{}:pull", self.reference.repository);
        let mut fields = vec![("scope", scope.as_str())];
        fields.extend(service.as_deref().map(|service| ("service", service)));
        let reply = if let Some(Credentials::RefreshToken(token)) = &credentials {
            fields.extend([
                ("grant_type", "refresh_token"),
                ("refresh_token", token),
                ("client_id", "thawbox"),
            ]);
            self.client.post_form(realm, &form(&fields))?
        } else {
            let separator = if realm.contains('?') { '&' } else { '?' };
            self.client.get(
                &format!("{realm}{separator}{}", form(&fields)),
                "application/json",
                basic.as_deref(),
            )?
        };
        let body = self.require_success(reply)?.json();
        let usable = |token: &&str| !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic());
        let token = ["token", "access_token"].iter().find_map(|&key| body.get(key)?.as_str().filter(usable));
        Ok(Some(format!("Bearer {}", token.ok_or(RegistryError::NoToken)?)))
    }
}

/// `application/x-www-form-urlencoded`, which serves as a query too.
fn form(fields: &[(&str, &str)]) -> String {
    Serializer::new(String::new()).extend_pairs(fields).finish()
}
