//! Authenticates to a registry, with Basic credentials or a bearer token.

use url::form_urlencoded::Serializer;

use super::challenge::Challenge;
use super::credentials::{self, Credentials};
use super::http::origin_of;
use super::{Login, RegistryError, Repository};

impl Repository<'_> {
    /// The `Authorization` header for further requests, unless there is nothing to offer. `other_host` is where a
    /// redirect has led, and gets only credentials that are stored for itself.
    pub(super) fn authenticate(
        &self,
        challenge: &Challenge,
        other_host: Option<&str>,
    ) -> Result<Option<String>, RegistryError> {
        let credentials = match (self.login, other_host) {
            (Login::Stored, _) => {
                credentials::find(other_host.unwrap_or(&self.reference.registry), self.progress)?
            }
            (Login::Password(name, password), None) => {
                Some(Credentials::Password(format!("{name}:{password}").into()))
            }
            _ => None,
        };
        let basic = credentials.as_ref().and_then(Credentials::basic);
        let Challenge::Bearer { realm, service, scope } = challenge else { return Ok(basic) };

        let own = format!("repository:{}:pull", self.reference.repository);
        let mut fields =
            Vec::from_iter(scope.as_deref().unwrap_or(&own).split(' ').map(|scope| ("scope", scope)));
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
            let url = format!("{realm}{separator}{}", form(&fields));
            let origin = origin_of(&url)?;
            self.client.get(&url, &[("accept", "application/json")], |host| {
                basic.clone().filter(|_| host == origin)
            })?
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
